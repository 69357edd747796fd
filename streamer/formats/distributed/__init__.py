"""torch distributed checkpoints."""
