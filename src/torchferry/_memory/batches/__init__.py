"""Recycles the memory of batches: in `segments` in a DataLoader worker, in the `pool` elsewhere."""
