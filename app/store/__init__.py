"""The models that the daemon holds, and the memory that they take."""
