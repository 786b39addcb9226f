"""Derivatives on tensors: the autograd node, and both modes from whichever rules an op has."""
