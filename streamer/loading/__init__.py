"""A load from its options to its tensors. Start at `pipeline`."""
