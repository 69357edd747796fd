"""From source strings to one validated index, with every file pinned to a version."""
