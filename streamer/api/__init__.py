"""The public functions and classes. `streamer` exports them."""
