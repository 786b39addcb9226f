"""Tables as datasets, and batches back as samples and tables."""

from torchferry.data._batches import concat, uncollate
from torchferry.data._rows import Rows
from torchferry.data._to_arrow import to_arrow

__all__ = ["Rows", "concat", "to_arrow", "uncollate"]
