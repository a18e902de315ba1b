"""The forms of a 2-D convolution that a CPU runs faster than XLA's own."""
