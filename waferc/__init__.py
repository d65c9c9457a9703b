"""waferc."""
