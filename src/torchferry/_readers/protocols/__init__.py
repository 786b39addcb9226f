"""Readers of what any library may offer: array interfaces, DLPack, and wrapped arrays."""
