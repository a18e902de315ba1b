"""Cross-entropy: the public ops, the passes over the logits, and a head that works in chunks."""
