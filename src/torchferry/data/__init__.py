"""Tables as datasets, and batches back as samples and tables."""

from torchferry import _formats
from torchferry.data import stored  # noqa: F401
from torchferry.data._concat import concat, uncollate
from torchferry.data._rows import Rows
from torchferry.data._to_arrow import to_arrow

__all__ = ["Rows", "concat", "to_arrow", "uncollate"]

_formats.publish(__name__)
