"""PyTorch modules to the nn dialect."""
