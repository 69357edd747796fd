"""Writing checkpoints. Start at `saving`. Its data comes from `tensors` or `converting`."""
