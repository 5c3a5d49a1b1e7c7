"""The code that runs on the target, which is this machine or an ssh host.

It is sent to ssh targets as source, so it must run on Python 3.8 with only NumPy and a runtime.
"""
