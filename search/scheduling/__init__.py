"""Decides what to profile and train next. It reads no clock, so its decisions can be replayed."""
