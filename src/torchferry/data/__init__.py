"""Tables as datasets and batches, and batches back as samples and tables."""

from torchferry import _formats
from torchferry.data import stored  # noqa: F401
from torchferry.data._categories import find_categories
from torchferry.data._epochs.api import Batches
from torchferry.data._results.concat import concat
from torchferry.data._results.to_arrow import to_arrow
from torchferry.data._results.uncollate import uncollate
from torchferry.data._rows import Rows

__all__ = ["Batches", "Rows", "concat", "find_categories", "to_arrow", "uncollate"]

_formats.publish(__name__)
