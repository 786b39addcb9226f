"""The names by which pickles refer to internals. They never change, and are no API."""

from torchferry._memory.readonly.spawning import map_array

__all__ = ["map_array"]
