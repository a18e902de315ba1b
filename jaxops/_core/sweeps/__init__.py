"""Running a per-element formula through XLA or as a kernel, and the choice between them."""
