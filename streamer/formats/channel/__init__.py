"""A channel of published versions. docs/reference/channels.md specifies the format."""
