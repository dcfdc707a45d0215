"""What a job gets: its devices, its whitelist and its variables."""
