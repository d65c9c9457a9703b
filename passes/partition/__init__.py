"""Divides a model by precision, replicas, streaming and phases."""
