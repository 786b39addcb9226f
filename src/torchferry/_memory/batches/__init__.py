"""Recycles the memory of batches: in a `ring` in a DataLoader worker, in the `pool` elsewhere."""
