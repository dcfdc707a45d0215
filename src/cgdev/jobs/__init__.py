"""A job's life: grant, confine, release."""
