"""Evaluation of trained models on datasets, and prediction on images and videos."""
