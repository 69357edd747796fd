"""The daemon and the command line. Installs as `streamer_app`; nothing in it is public."""
