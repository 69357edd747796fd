"""`streamer.follow`. Read `follower.py` first: it stages what a feed offers, and swaps that in."""
