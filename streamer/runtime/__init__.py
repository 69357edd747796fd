"""What every stage runs on: jobs, threads, cancellation and progress."""
