"""tensor and collate: one tensor, or one batch, from nested data."""
