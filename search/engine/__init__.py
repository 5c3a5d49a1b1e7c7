"""Runs a study: plans it, dispatches the scheduler's tasks and stores their results."""
