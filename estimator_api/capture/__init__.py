"""Turns a model_fn into one step that can be compiled."""
