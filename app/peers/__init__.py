"""Serving resident models to other nodes, and taking them from other daemons."""
