"""A sample node, and a job that reports what it can open, for `cgdev demo`."""
