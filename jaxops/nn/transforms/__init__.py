"""Functions that take a model and its state, and adapt or describe them."""
