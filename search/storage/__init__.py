"""The study directory, which is the source of truth, and the resolution of model names."""
