"""Serving a request to load a model."""
