"""The shapes and dtypes that an op declares for its outputs, given its inputs."""

import functools
import inspect
from collections.abc import Sequence

import torch

from torchferry._compat import dispatcher
from torchferry._errors import Refusal
from torchferry._op.calls import definition as definitions
from torchferry._op.calls import structure
from torchferry._op.calls.call import Call, parameters
from torchferry._op.calls.plan import Plan, at_least_single
from torchferry._op.calls.signature import Shape, broadcast
from torchferry._rules import dtypes as _dtypes
from torchferry._rules import promotion

_CPU = torch.device("cpu")
# The dtype that holds each type of number without loss.
NUMBER_DTYPES = (
    ((bool, torch.SymBool), torch.bool),
    ((int, torch.SymInt), torch.int64),
    ((float, torch.SymFloat), torch.float64),
    ((complex,), torch.complex128),
)


def plan(call: Call, shapes: Sequence[Shape], dtypes: Sequence[torch.dtype]) -> Plan:
    """The plan of the function or the NumPy rule that `call` runs."""
    loops = call.loop_shapes(shapes)
    loop = broadcast(call.definition.name, loops)
    inputs = [shape[len(own) :] for shape, own in zip(shapes, loops, strict=True)]
    if call.rule:
        outputs = [inputs[index] for index in call.rule.results_like]
        declared = [at_least_single(dtypes[i]) for i in call.rule.results_like]
    else:
        count = call.count_operands(len(shapes))
        outputs, declared = _declared(call, shapes[:count], inputs[:count], dtypes[:count])
    if any(isinstance(size, torch.SymInt) for shape in (*shapes, *outputs) for size in shape):
        return Plan(loop, inputs, outputs, declared)
    sole = None
    is_one_float = declared in ([torch.float32], [torch.float64])
    if is_one_float and not call.definition.out and 0 not in loop + outputs[0]:
        sole = loop + outputs[0], _dtypes.TO_NUMPY[declared[0]]
    is_one_run = call.definition.vectorized or not loop
    is_plain = bool(sole) and is_one_run and call.definition.takes_views
    partial = [index for index, own in enumerate(loops) if own != loop]
    return Plan(loop, inputs, outputs, declared, partial, sole, is_plain)


def _declared(
    call: Call, shapes: Sequence[Shape], cores: Sequence[Shape], dtypes: Sequence[torch.dtype]
) -> tuple[list[Shape], list[torch.dtype]]:
    """The core shape and the dtype of each output of the function."""
    name, signature, dtype = call.definition.name, call.definition.signature, call.definition.dtype
    declared: Sequence[torch.dtype | None]
    if signature:
        outputs = signature.output_shapes(name, shapes)
        scalar = [part == structure.SCALAR for part in call.args[1:]]
        strong = [d for d, is_scalar in zip(dtypes, scalar, strict=True) if not is_scalar]
        numbers = [d for d, is_scalar in zip(dtypes, scalar, strict=True) if is_scalar]
        declared = [None] * len(outputs)
    elif call.definition.out:
        outputs, declared = _ask_out(call, cores, dtypes)
    else:
        outputs = [broadcast(name, cores)] * (len(dtype) if isinstance(dtype, tuple) else 1)
        args, strong = call.arguments([None] * len(shapes)), list(dtypes)
        numbers = [d for kinds, d in NUMBER_DTYPES for arg in args if type(arg) in kinds]
        declared = [None] * len(outputs)
    given = dtype if isinstance(dtype, tuple) else [dtype] * len(declared)
    if len(given) != len(declared):
        raise ValueError(f"{name}: dtype= has {len(given)} entries for {len(declared)} outputs.")
    try:
        return outputs, [
            ours or theirs or promotion.dtype_of_operands(strong, numbers)
            for ours, theirs in zip(given, declared, strict=True)
        ]
    except Refusal as refusal:
        raise refusal.error(name, "the call") from None


def _ask_out(
    call: Call, shapes: Sequence[Shape], dtypes: Sequence[torch.dtype]
) -> tuple[list[Shape], list[torch.dtype]]:
    assert call.definition.out
    out = call.bind(call.definition.out)
    if isinstance(out, functools.partial) and out is not call.definition.out:
        # Most keywords, such as a tolerance, have no bearing on shapes.
        accepted = parameters(out.func)
        if not any(p.kind is inspect.Parameter.VAR_KEYWORD for p in accepted.values()):
            keywords = {k: v for k, v in out.keywords.items() if k in accepted}
            out = functools.partial(out.func, *out.args, **keywords)
    splitter = structure.Splitter()
    with torch.device("meta"):
        metas = [torch.empty(s, dtype=d) for s, d in zip(shapes, dtypes, strict=True)]
        try:
            result = out(*call.arguments(metas))
        except RuntimeError as error:
            error.add_note(
                f"{call.definition.name}: out= is given meta tensors, which have no values. Get a "
                "size that depends on the data from torch.library.get_ctx().new_dynamic_size()."
            )
            raise
    layout = splitter.split(result, arrays_as_tensors=False)
    if not splitter.tensors:
        raise TypeError(
            f"{call.definition.name}: out= returned {result!r}. It must return a tensor, such as "
            "x.new_empty(shape), or a structure of tensors."
        )
    call.results[len(splitter.tensors)] = layout, splitter.objects
    return [tuple(t.shape) for t in splitter.tensors], [t.dtype for t in splitter.tensors]


class CannotStack(RuntimeError):
    """vmap has met outputs whose size depends on the data."""


class DynamicSizes:
    """Stands in for ``torch.library.get_ctx()`` while `out` runs outside a tracer.

    It first gives each data-dependent size an unlikely value, which shows where the size
    lies in the outputs. Once the function has run, `learn` reads the real ones there.
    """

    def __init__(self, call: Call, shapes: Sequence[Shape], dtypes: Sequence[torch.dtype]) -> None:
        self._inputs = call, shapes, dtypes
        self._values: list[int] = []
        self.bounds: list[tuple[int, int | None]] = []

    def plan(self) -> Plan:
        self.bounds = []
        with dispatcher.serving_library_ctx(self, definitions.lock):
            return plan(*self._inputs)

    def new_dynamic_size(self, *, min: int = 0, max: int | None = None) -> int:
        call, shapes, _ = self._inputs
        call.definition.has_dynamic_sizes = True
        if call.batch:
            raise CannotStack(
                f"{call.definition.name}: vmap cannot stack outputs whose size depends on the "
                "data. Pad them to a fixed size, or use a loop."
            )
        if len(self._values) == len(self.bounds):
            value = self._values[-1] + 1_009 if self._values else 30_011
            while any(value in shape for shape in shapes):
                value += 1_009
            self._values.append(value)
        self.bounds.append((min, max))
        return self._values[len(self.bounds) - 1]

    def learn(self, provisional: Plan, found: Sequence[Shape]) -> Plan:
        name = self._inputs[0].definition.name
        real: dict[int, int] = {}
        for declared, shape in zip(provisional.outputs, found, strict=True):
            for size, actual in zip(declared, shape, strict=False):
                real.setdefault(size, actual)
        for index, (low, high) in enumerate(self.bounds):
            size = real.get(self._values[index], -1)
            if size < low or (high is not None and size > high):
                raise ValueError(
                    f"{name}: the function returned the shapes {list(found)}, and no dimension "
                    f"there fits the size that out= declared with min={low}, max={high}."
                )
            self._values[index] = size
        return self.plan()


def learn_layout(
    call: Call, shapes: Sequence[Shape], dtypes: Sequence[torch.dtype], count: int
) -> None:
    """Have `out` give the structure of the `count` outputs. A graph may call a rule first."""
    if call.definition.out and count not in call.results:
        plain = call.of_function().derive(batch=0)
        DynamicSizes(plain, [shape[call.batch :] for shape in shapes], dtypes).plan()


def result_device(name: str, tensors: Sequence[torch.Tensor]) -> torch.device:
    """The device of the inputs. CPU tensors may join in, since NumPy arguments become those."""
    devices = {tensor.device for tensor in tensors if not tensor.is_cpu}
    if len(devices) > 1:
        listed = " and ".join(sorted(map(str, devices)))
        raise RuntimeError(f"{name}: the arguments are on {listed}. Move them to one device.")
    return devices.pop() if devices else _CPU
