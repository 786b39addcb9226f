"""The names by which pickles refer to internals. They never change, and are no API."""

from torchferry.ray._batch import Converter

__all__ = ["Converter"]
