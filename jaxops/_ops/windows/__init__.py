"""Windows that slide over images: their geometry, convolving, and the search for maxima."""
