"""Importers that turn a model into the nn dialect."""
