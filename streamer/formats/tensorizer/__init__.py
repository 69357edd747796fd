"""The tensorizer format."""
