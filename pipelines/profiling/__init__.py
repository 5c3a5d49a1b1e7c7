"""Measures the cost of a candidate without training it."""
