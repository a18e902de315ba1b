"""The formulas of the built-in ops that have kernels: arrays in, arrays out."""
