"""The names by which pickles refer to internals. They never change, and are no API."""

from torchferry.pymc._log_density import _load as load_log_density

__all__ = ["load_log_density"]
