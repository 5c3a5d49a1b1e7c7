"""Energy meters: the base classes in `base.py`, one module per vendor, and `discovery.py`."""
