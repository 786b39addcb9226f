"""Queries and rewrites of PyTensor graphs. Nothing here runs torch code."""
