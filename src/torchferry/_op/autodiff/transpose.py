"""The transpose of a linear rule, which turns a vjp into a jvp and back."""

import functools
import math
import threading
from collections.abc import Callable

import torch

from torchferry._compat import levels
from torchferry._op.autodiff.points import Vectors
from torchferry._op.autodiff.slices import map_rows
from torchferry._rules import sizes

Linear = Callable[[Vectors], Vectors]

_probing = threading.local()


def transpose(
    linear: Linear, domain: Vectors, covectors: Vectors, elementwise: bool, in_numpy: bool
) -> Vectors:
    """Apply the transpose of `linear`, which takes tensors like `domain`, to `covectors`.

    Complex numbers count as pairs of reals, as in autograd. An `elementwise` map is
    diagonal, and the result is then left at the broadcast shape. Autograd cannot follow a
    map that is written `in_numpy`.
    """
    if not (elementwise or in_numpy):
        try:
            return _by_autograd(linear, domain, covectors)
        except RuntimeError:
            pass  # A fault of the rule itself comes up again below.
    return {
        index: _by_columns(functools.partial(_pair, linear, index, covectors), like, elementwise)
        for index, like in domain.items()
    }


def is_being_transposed(level: int) -> bool:
    """Whether the `grad` transform at `level` is the one that transposes a rule."""
    return level == getattr(_probing, "level", None)


def _by_autograd(linear: Linear, domain: Vectors, covectors: Vectors) -> Vectors:
    def probe(vectors: Vectors) -> Vectors:
        outer = getattr(_probing, "level", None)
        _probing.level = levels.innermost_transform().level()
        try:
            images = {i: image for i, image in linear(vectors).items() if i in covectors}
        finally:
            _probing.level = outer
        if not images or not all(image.requires_grad for image in images.values()):
            raise RuntimeError("Autograd cannot follow the rule, and would give zeros.")
        return images

    zeros = {index: torch.zeros_like(like) for index, like in domain.items()}
    images, pull_back = torch.func.vjp(probe, zeros)[:2]
    result: Vectors = pull_back({index: covectors[index] for index in images})[0]
    return result


def _pair(
    linear: Linear, index: int, covectors: Vectors, direction: torch.Tensor
) -> list[torch.Tensor]:
    images = linear({index: direction})
    return [(images[i].conj() * covectors[i]).real for i in images if i in covectors]


def _by_columns(
    pair: Callable[[torch.Tensor], list[torch.Tensor]], like: torch.Tensor, elementwise: bool
) -> torch.Tensor:
    """Evaluate the rule on a basis. That is slower, but asks nothing of how it is written."""
    zero = torch.zeros((), dtype=like.dtype.to_real(), device=like.device)

    def column(direction: torch.Tensor) -> Vectors:
        return {0: sum((product.sum() for product in pair(direction)), zero)}

    def component(unit: complex) -> torch.Tensor:
        if elementwise:
            return sum(pair(torch.full_like(like, unit)), zero)
        size = math.prod(like.shape)
        if size == 0:
            return zero.expand(like.shape)
        if isinstance(size, int):
            _require_basis(size, like.itemsize)
        basis = unit * torch.eye(size, dtype=like.dtype, device=like.device)
        columns = map_rows(column, [basis.reshape(size, *like.shape)], [True], [0])
        return columns[0].reshape(like.shape)

    return component(1) + 1j * component(1j) if like.is_complex() else component(1)


def _require_basis(size: int, itemsize: int) -> None:
    if not sizes.fits_in_memory(size * size * itemsize):
        raise MemoryError(
            f"To give the other mode of differentiation, a numpy_op's only rule must run on {size} "
            f"basis vectors, which take {size * size * itemsize / 1e9:,.0f} GB. Add the missing "
            "rule with register_vjp or register_jvp."
        )
