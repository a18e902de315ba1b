"""One file for each family of models: its blocks, its variants and its timm names."""
