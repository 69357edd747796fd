"""Publishing versions: `snapshot` finds what changed, and a `Target` makes it appear."""
