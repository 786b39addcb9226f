"""Torch code inside a PyTensor graph."""
