"""transformers: `streamer.from_pretrained`."""
