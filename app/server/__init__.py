"""The daemon's process: its settings, sockets and routes."""
