"""Functions and models in, something else out."""
