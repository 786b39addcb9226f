"""The compiled code of a routine, by the layout of its inputs, and when to make more."""

import warnings
from collections.abc import Hashable, Sequence

import numpy as np
import torch

from torchferry._compat import wrappers
from torchferry.pytensor._core import tracing
from torchferry.pytensor._core.context import Context
from torchferry.pytensor._core.steps import Routine
from torchferry.pytensor._core.types import Value
from torchferry.pytensor._inductor.compiled import Compiled

# "auto" compiles once eager runs have cost about as much as compiling will: this long, and
# as long again for every hundred steps.
COMPILE_SECONDS = 3.0
# Shapes that keep changing would otherwise compile for ever.
MOST_VERSIONS = 8
_MAX_TIMED_LAYOUTS = 256

_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)

Layout = tuple[Hashable, ...]


def layout_of(values: Sequence[Value]) -> Layout:
    """What compiled code assumes about `values`."""
    return tuple(map(_assumption, values))


def _assumption(value: Value) -> Hashable:
    """A tensor's layout or a host value's contents. None if compiled code cannot read `value`."""
    if isinstance(value, torch.Tensor):
        if type(value) not in _PLAIN_TENSORS or wrappers.is_legacy_batch(value):
            return None
        return value.dtype, value.shape, value.stride(), value.is_neg()
    if isinstance(value, (np.ndarray, np.generic)):
        return value.shape, value.tobytes()
    return repr(value)


class CodeCache:
    """The `versions` of a traceable routine. It stands for about `size` nodes."""

    def __init__(self, routine: Routine, context: Context, size: int) -> None:
        self.routine = routine
        self.versions: dict[Layout, Compiled] = {}
        self._size = size
        self._context = context
        self._eager_seconds: dict[Layout, float] = {}
        self._stays_eager = context.device.type == "meta"

    def note_eager_run(
        self, layout: Layout, seconds: float, values: Sequence[Value], results: Sequence[Value]
    ) -> None:
        """Count a run for which there was no code, and compile if that now pays."""
        if self._may_compile(layout) and self._is_worth_compiling(layout, seconds):
            with tracing.LOCK:
                # Another thread may have compiled meanwhile.
                if self._may_compile(layout) and layout not in self.versions:
                    self._compile(layout, values, results)

    @property
    def is_closed(self) -> bool:
        """Whether no more code will be made."""
        return self._stays_eager or len(self.versions) >= MOST_VERSIONS

    def _may_compile(self, layout: Layout) -> bool:
        return not self.is_closed and None not in layout

    def _is_worth_compiling(self, layout: Layout, seconds: float) -> bool:
        if self._context.compile is True:
            return True
        if len(self._eager_seconds) > _MAX_TIMED_LAYOUTS:
            self._eager_seconds.clear()
        spent = self._eager_seconds.get(layout)
        # The first run pays for warming up, and may be the only one.
        self._eager_seconds[layout] = total = 0.0 if spent is None else spent + seconds
        return spent is not None and total >= COMPILE_SECONDS * (1 + self._size / 100)

    def _compile(self, layout: Layout, values: Sequence[Value], expected: Sequence[Value]) -> None:
        findings = self._context.findings
        try:
            self.versions[layout] = Compiled(self.routine, values, expected, self._context.device)
        except tracing.Untraceable:
            self._stays_eager = True
        except Exception as error:
            self._stays_eager = True
            if not findings.has_failed_to_compile:
                findings.has_failed_to_compile = True
                warnings.warn(
                    "torchferry.pytensor could not compile this function, and runs it in eager "
                    f"torch. Pass compile=False not to try. {type(error).__name__}: {error}",
                    RuntimeWarning,
                    stacklevel=2,
                )
