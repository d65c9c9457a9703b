"""A TensorFlow model_fn: captured once in a plain graph, then replayed into an XLA function."""
