"""Loading a rank's pieces of a model, and sharing the reading among ranks."""
