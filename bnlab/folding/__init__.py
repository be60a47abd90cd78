"""`bnlab.fold`: BatchNormalization folded into the layers beside it."""
