"""JAX functions to the nn dialect, and ONNX models to JAX functions."""
