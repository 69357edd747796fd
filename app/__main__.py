"""`python -m streamer_app`."""

from .cli import main

main()
