"""Checks an installation, its devices and their meters."""
