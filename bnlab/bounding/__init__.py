"""Output bounds over a box of inputs, by intervals and zonotopes; and an affine network as one matrix."""
