"""`streamer run`: fetching a model while the command that needs it starts."""
