"""A special function in compiled code, which a replay calls straight on its buffers."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import scipy.special
import torch

from torchferry._compat import modes
from torchferry.pytensor._core import forms, tracing
from torchferry.pytensor._inductor import replay
from torchferry.pytensor._lowerings.aliases import TensorFunction
from torchferry.scipy._special_values import incomplete_gamma

# What the ops of these names compute, with their corrections to SciPy's values.
_VALUES: dict[str, Callable[..., np.ndarray]] = {
    "betainc": scipy.special.betainc,
    "gammainc": functools.partial(incomplete_gamma, "gammainc"),
    "gammaincc": functools.partial(incomplete_gamma, "gammaincc"),
}


def direct_if_traced(name: str, function: TensorFunction) -> TensorFunction:
    """`function`, which computes `name` on float64 tensors in any context."""

    def run(*inputs: torch.Tensor) -> torch.Tensor:
        is_plain = tracing.is_active() and not modes.has_transforms()
        if is_plain and all(x.is_cpu and not forms.carries_gradient(x) for x in inputs):
            result: torch.Tensor = _OP(name, inputs)[0]
            return result
        return function(*inputs)

    return run


def _new_outputs(name: str, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [inputs[0].new_empty(torch.broadcast_shapes(*[x.shape for x in inputs]))]


def _bind(
    name: str, inputs: Sequence[torch.Tensor]
) -> tuple[list[torch.Tensor], Callable[[], None]]:
    outputs = _new_outputs(name, inputs)
    *arrays, out = [x.numpy(force=True) for x in (*inputs, *outputs)]

    def fill() -> None:
        with np.errstate(all="ignore"):
            out[...] = _VALUES[name](*arrays)

    return outputs, fill


_OP = replay.define_operator(
    "pytensor_ufunc(str name, Tensor[] inputs) -> Tensor[]", _bind, _new_outputs
)
