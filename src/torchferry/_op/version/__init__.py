"""The default version of an op. Saved programs hold these digests, so they must not change."""
