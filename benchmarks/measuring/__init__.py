"""Timing programs, and counting what they move."""
