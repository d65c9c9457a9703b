"""From tiled nn ops to PE programs, with their buffers and addresses."""
