"""Batches joined, split into samples, or written as a table."""
