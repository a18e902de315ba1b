"""Choosing an implementation by checking and timing a whole step on the device that runs it."""
