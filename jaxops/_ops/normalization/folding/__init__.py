"""Batch norm folded into the convolution before it, whose own output is then never stored."""
