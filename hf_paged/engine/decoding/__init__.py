"""Decoders, which turn logits into updates: greedy search and sampling, beams, and the rows of a cache."""
