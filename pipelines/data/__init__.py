"""Dataset loading, validation, splitting and caching."""
