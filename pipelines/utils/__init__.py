"""File system, serialization, system and formatting helpers."""
