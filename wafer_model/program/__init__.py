"""What a PE program is: kernels, buffers, instructions, and the words that flows carry."""
