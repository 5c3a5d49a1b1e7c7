"""Inference runtimes, and the detectors that run on any of them.

`session.py` defines the `InferenceSession` protocol. Each runtime in `registry.py` is one module
whose `open_session` returns an implementation of it. `detector.py` adds preprocessing and NMS.

This package is sent to ssh targets as source, and an export's `detect.py` is assembled from its
modules. So it must run on Python 3.8 and OpenCV 4.5, without torch.
"""
