"""The client's side of the daemon's HTTP API and attach protocol. It needs no torch."""
