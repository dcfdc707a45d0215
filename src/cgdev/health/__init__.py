"""Faults: reading them, taking devices out of service, and resetting those that a reset cures."""
