"""One lifecycle for every scheduler's jobs, and one package for each scheduler."""
