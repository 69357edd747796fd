"""Carrying out a plan. Start at `executor`."""
