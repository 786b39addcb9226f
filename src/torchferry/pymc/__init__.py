"""A PyMC model as a torch function."""

import importlib.util

from torchferry import _errors, _formats

if importlib.util.find_spec("pymc") is None:
    raise _errors.missing_extra("pymc")

from torchferry.pymc import stored  # noqa: F401
from torchferry.pymc._log_density import LogDensity

__all__ = ["LogDensity"]

_formats.publish(__name__)
