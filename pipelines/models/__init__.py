"""PyTorch models: serialization, device selection and complexity."""
