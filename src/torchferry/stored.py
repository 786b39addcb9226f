"""The names by which pickles refer to internals. They never change, and are no API."""

from torchferry._numpy_function import NumpyFunction
from torchferry._op.api import NumpyOp
from torchferry._op.api import _Method as NumpyMethod
from torchferry._op.calls.signature import Signature

__all__ = ["NumpyFunction", "NumpyMethod", "NumpyOp", "Signature"]
