"""Handing a resident model to another process."""
