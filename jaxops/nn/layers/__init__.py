"""The base of all layers, and one file for each family of them."""
