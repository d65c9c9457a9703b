"""JAX functions to the nn dialect, and ONNX and PyTorch models as JAX functions."""
