"""From an index to a plan: what to read, and where each byte goes. It does no I/O."""
