"""Notices when SciPy takes finite differences of a function that rounds their steps away.

The solver would see no slope, and return its start as a success.
"""

import collections
import inspect
import math
import sys
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from torchferry import _tree

_ABSOLUTE_STEPS = (1e-8, 2.0**-26, 2.0 ** (-52 / 3))  # SciPy's defaults for an unknown below 1
_LONGEST_STEP = 0.05  # SciPy's step for float16 is 0.03. A longer move is no difference.
_SAMPLES = 4096  # entries of a large argument that are compared
_HISTORY = 16  # A loss may call the function several times, on different data.


class Difference(NamedTuple):
    leaves: tuple[int, ...]  # which leaves of the arguments moved
    size: float  # relative

    def is_lost_in(self, dtype: torch.dtype) -> bool:
        """Whether rounding is over 1% of the step, and the step is not the usual one for it."""
        epsilon = torch.finfo(dtype).eps
        return self.size < min(100 * epsilon, epsilon**0.5 / 2)


class Detector:
    """Remembers the recent calls that one of SciPy's optimisers made to a function."""

    def __init__(self) -> None:
        self._points: collections.deque[dict[int, np.ndarray]] = collections.deque(maxlen=_HISTORY)
        self._seen: set[object] = set()  # the kinds of step since the last point
        self._start: object = None  # MINPACK's x0, by which one solve is told from the next
        self._steps_taken = 0  # in that solve

    def step(self, arguments: object) -> Difference | None:
        """The finite-difference step that this call takes, if it is the first of its kind.

        A check slows the call, so the other steps of the same gradient go without.
        """
        frames = _optimize_frames()
        if not frames:
            return None
        point = {
            index: np.array(leaf).ravel()[:: 1 + np.size(leaf) // _SAMPLES]
            for index, leaf in enumerate(_tree.flatten(arguments).leaves)
            if isinstance(leaf, float) or (type(leaf) is np.ndarray and leaf.dtype.char in "dD")
        }
        step = None
        if any(map(_takes_differences, frames)):
            step = next(self._steps_to(point), None)
        elif minpack := _minpack_without_jacobian(frames):
            step = self._step_of_minpack(point, minpack)
        if step is None:
            self._points.append(point)
            self._seen.clear()
            return None
        kind = step.leaves, math.frexp(step.size)[1] // 3
        is_new = kind not in self._seen
        self._seen.add(kind)
        return step if is_new else None

    def _steps_to(self, point: Mapping[int, np.ndarray]) -> Iterator[Difference]:
        return filter(None, (_between(base, point) for base in reversed(list(self._points))))

    def _step_of_minpack(
        self, point: Mapping[int, np.ndarray], minpack: Mapping[str, Any]
    ) -> Difference | None:
        """MINPACK takes its differences in compiled code, so the stack does not show them."""
        if minpack["x0"] is not self._start:
            self._start, self._steps_taken = minpack["x0"], 0
            self._points.clear()
        # This is its relative step. The caller may shift or scale the unknowns on their way here.
        own = max(minpack["epsfcn"] or 0, np.finfo(float).eps) ** 0.5
        step = next((step for step in self._steps_to(point) if step.size < 1000 * own), None)
        if step is None:
            return None
        self._steps_taken += 1
        # It starts with a difference for each unknown. A later short move may be convergence.
        is_difference = self._steps_taken <= np.size(minpack["x0"])
        return step if is_difference else step._replace(size=max(step.size, own))


def _optimize_frames() -> list[types.FrameType]:
    """The frames of scipy.optimize in the innermost run of SciPy's frames on the stack."""
    if "scipy.optimize" not in sys.modules:
        return []
    frame, frames, is_inside = inspect.currentframe(), [], False
    while frame:
        module = frame.f_globals.get("__name__") or ""
        if is_inside and not module.startswith("scipy."):
            break
        is_inside = module.startswith("scipy.")
        if module.startswith("scipy.optimize"):
            frames.append(frame)
        frame = frame.f_back
    return frames


def _takes_differences(frame: types.FrameType) -> bool:
    is_numdiff = frame.f_globals["__name__"].endswith("._numdiff")
    return is_numdiff or frame.f_code.co_name == "approx_fhess_p"


def _minpack_without_jacobian(frames: Sequence[types.FrameType]) -> Mapping[str, Any] | None:
    """The variables of the caller of MINPACK, such as `leastsq`, if it was given no Jacobian."""
    for frame in frames:
        if "epsfcn" in frame.f_code.co_varnames:
            found = frame.f_locals
            has_jacobian = found.get("Dfun") or found.get("jac")
            return None if has_jacobian or "epsfcn" not in found else found
    return None


def _is_among(step: float, steps: Sequence[float]) -> bool:
    return any(abs(step / known - 1) < 1e-5 for known in steps)  # Rounding leaves 1e-8.


def _between(base: Mapping[int, np.ndarray], point: Mapping[int, np.ndarray]) -> Difference | None:
    if [(i, x.shape) for i, x in base.items()] != [(i, x.shape) for i, x in point.items()]:
        return None
    sizes = {}
    for index, x in base.items():
        moved = (point[index] != x) & np.isfinite(x)
        if moved.any():
            steps, scales = abs(point[index][moved] - x[moved]), abs(x[moved])
            is_absolute = _is_among(float(steps.max()), _ABSOLUTE_STEPS)
            scales = np.maximum(scales, 1) if is_absolute else np.where(scales == 0, 1, scales)
            sizes[index] = float(np.median(steps / scales))
    if sizes and max(sizes.values()) < _LONGEST_STEP:
        return Difference(tuple(sizes), max(sizes.values()))
    return None


class Precision(TorchFunctionMode):
    """Follows some tensors through torch functions, and notes the coarsest dtype on each way."""

    def __init__(self, sources: Sequence[object]) -> None:
        super().__init__()
        # Each tensor is kept alive, so that no id is reused.
        self._coarsest = {id(x): (x, x.dtype) for x in _floats(sources)}
        self._narrowed_to = [x.dtype for x in _floats(sources)]

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        inputs = list(_floats([args, list((kwargs or {}).values())]))
        if any(x.dtype == torch.float64 for x in inputs):
            self._narrowed_to += [x.dtype for x in _floats(result)]
        dtype = self.of(inputs)
        if dtype is not None:
            for x in _floats(args[0] if func is torch.Tensor.__setitem__ else result):
                self._coarsest[id(x)] = x, max(dtype, x.dtype, key=_epsilon)
        return result

    def of(self, values: object) -> torch.dtype | None:
        """The coarsest dtype on the way to any of `values`, or None if no way leads there."""
        found = [self._coarsest[id(x)][1] for x in _floats(values) if id(x) in self._coarsest]
        return max(found, key=_epsilon, default=None)

    def of_result(self, result: object) -> torch.dtype:
        """As `of`. Where the way is lost, as in torch.func or .item(), any narrowing counts."""
        leaves = _tree.flatten(result).leaves
        seen = [torch.float64, *self._narrowed_to, *(x.dtype for x in _floats(leaves))]
        return self.of(leaves) or max(seen, key=_epsilon)


def _epsilon(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps


def _floats(x: object) -> Iterator[torch.Tensor]:
    if isinstance(x, torch.Tensor) and (x.is_floating_point() or x.is_complex()):
        yield x
    elif isinstance(x, (tuple, list)):
        for item in x:
            yield from _floats(item)
