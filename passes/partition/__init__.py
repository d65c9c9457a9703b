"""Divides a model for one way of running it: precision, replicas, streaming and phases."""
