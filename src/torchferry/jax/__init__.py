"""JAX functions as torch ops."""

from torchferry import _formats
from torchferry._errors import missing_extra

try:
    import jax  # noqa: F401
except ImportError as error:
    raise missing_extra("jax") from error

from torchferry.jax._wrap_jax import wrap_jax

__all__ = ["wrap_jax"]

_formats.publish(__name__)
