"""What cgdev keeps on disk. `files` lists every file."""
