"""Benchmarks: each times torchferry beside its peers in one process and prints ratios."""
