"""Synchronization of a study's records to MLflow runs, and the MLflow UI."""
