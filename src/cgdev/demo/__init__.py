"""A sample node for `cgdev demo`."""
