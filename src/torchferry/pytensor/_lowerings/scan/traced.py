"""A loop as one op in the compiled code around it, so that it does not split that code."""

import itertools
import weakref
from collections.abc import Callable, Sequence

import torch

from torchferry.pytensor._core import checks, tracing
from torchferry.pytensor._core.types import StepFunction, Value
from torchferry.pytensor._inductor import replay

# Computes a loop's outputs from the current values of its inputs. Returns whether it succeeded.
Filler = Callable[[], bool]
# Given the inputs and the outputs, a Filler that runs no Python for each step, if there is one yet.
Prepare = Callable[[Sequence[Value], Sequence[torch.Tensor]], Filler | None]
_Layouts = list[tuple[torch.Size, torch.dtype]]

# Shapes that keep changing must not fill memory.
_MOST_LAYOUTS = 256

_SITES: weakref.WeakValueDictionary[str, "_CallSite"] = weakref.WeakValueDictionary()
_numbers = itertools.count()


class TracedLoop:
    """Runs `loop`, or stands for it in a trace that follows a run with the same shapes."""

    def __init__(self, loop: StepFunction, prepare: Prepare) -> None:
        self.loop = loop
        self.prepare = prepare
        # The shapes and dtypes of the outputs, by those of the inputs.
        self._layouts: dict[object, _Layouts] = {}
        # Compiled code refers to these only by their keys.
        self._calls: list[_CallSite] = []

    def __call__(self, *inputs: Value) -> Sequence[Value]:
        key = tuple([x.shape if isinstance(x, torch.Tensor) else int(x) for x in inputs])
        if not tracing.is_active():
            outputs = self.loop(*inputs)
            if key not in self._layouts:
                if len(self._layouts) >= _MOST_LAYOUTS:
                    self._layouts.clear()
                self._layouts[key] = [(x.shape, x.dtype) for x in outputs]
            return outputs
        self._calls.append(call := _CallSite(self, inputs, self._layouts[key]))
        tensors = [x for x in inputs if isinstance(x, torch.Tensor)]
        results: list[torch.Tensor] = _OP(call.key, tensors)
        # The eager run that follows a failed check raises the loop's own error.
        checks.require(results.pop(), RuntimeError)
        return results


class _CallSite:
    """One loop in one piece of compiled code, where its lengths and shapes are constants."""

    def __init__(self, traced: TracedLoop, inputs: Sequence[Value], layouts: _Layouts) -> None:
        self._loop, self._prepare = traced.loop, traced.prepare
        self._lengths = [None if isinstance(x, torch.Tensor) else x for x in inputs]
        self._layouts = [*layouts, (torch.Size(), torch.bool)]
        # Inductor's cache on disk tells two calls apart only by their arguments.
        self.key = f"{next(_numbers)} {[(list(shape), dtype) for shape, dtype in self._layouts]}"
        _SITES[self.key] = self

    def new_outputs(self) -> list[torch.Tensor]:
        return [torch.zeros(shape, dtype=dtype, device="cpu") for shape, dtype in self._layouts]

    def bind(
        self, tensors: Sequence[torch.Tensor]
    ) -> tuple[list[torch.Tensor], Callable[[], None]]:
        given = iter(tensors)
        inputs = [next(given) if length is None else length for length in self._lengths]
        *outputs, flag = results = self.new_outputs()
        succeeded = flag.numpy()
        filler = None

        def fill() -> None:
            nonlocal filler
            filler = filler or self._prepare(inputs, outputs)
            succeeded[()] = (filler and filler()) or self._fill_in_python(inputs, outputs)

        return results, fill

    def _fill_in_python(self, inputs: Sequence[Value], outputs: Sequence[torch.Tensor]) -> bool:
        try:
            results = self._loop(*inputs)
        except Exception:
            # An earlier check may have failed too, and then its error is the one to raise.
            return False
        for output, result in zip(outputs, results, strict=True):
            output.copy_(result)
        return True


_OP = replay.define_operator(
    "pytensor_loop(str key, Tensor[] tensors) -> Tensor[]",
    lambda key, tensors: _SITES[key].bind(tensors),
    lambda key, tensors: _SITES[key].new_outputs(),
)
