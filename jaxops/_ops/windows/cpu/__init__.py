"""The forms of 2-D convolutions and dense layers that a CPU runs faster than XLA's own."""
