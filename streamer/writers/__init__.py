"""Writing checkpoints. Start at `saving`. `converting` feeds it from another checkpoint."""
