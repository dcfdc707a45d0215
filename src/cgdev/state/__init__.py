"""What cgdev keeps on disk: one module for each file."""
