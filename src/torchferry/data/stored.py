"""The names by which pickles refer to internals. They never change, and are no API."""

from torchferry.data._pickling import _map_array as map_array

__all__ = ["map_array"]
