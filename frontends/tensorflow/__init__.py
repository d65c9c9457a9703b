"""TensorFlow functions, SavedModels and Keras models to the nn dialect."""
