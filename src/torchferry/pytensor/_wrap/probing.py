"""Trying a call on made-up values and on none, to learn its results and what it reads."""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from pytensor.tensor.type import TensorType

from torchferry._compat import inductor, wrappers
from torchferry._rules import dtypes, rehearsal
from torchferry._rules.captured import MapArguments
from torchferry._rules.watch import Watch
from torchferry.pytensor._core import tracing
from torchferry.pytensor._wrap.call import Placeholder, TorchCall, tensors_in, weights_of

Shape = tuple[int | None, ...]

# Limits on the search for sizes that the function accepts, where the graph does not give them.
_MAX_GUESSES = 16
_MAX_GUESSED_ELEMENTS = 2**24
# Unknown axes are made this much longer to see which results follow, in at most so many groupings.
_GROWTH = 128
_MAX_GROUPINGS = 64


class Trace(NamedTuple):
    """What a run without data shows about a call."""

    result: object
    captured: list[torch.Tensor]
    may_draw: bool
    # Whether it writes to a captured tensor, which compiled code may hold a copy of.
    writes: bool


def find_working_call(
    fn: Callable[..., Any],
    arguments: tuple[tuple[object, ...], dict[str, object], dict[str, Placeholder]],
    shapes: Sequence[Shape],
    input_dtypes: Sequence[torch.dtype],
) -> tuple[TorchCall, object]:
    """A call of `fn` that works on made-up inputs, and its result."""
    # The sizes of the tensors that a failed run meets, such as weights, are the next guesses.
    sizes = [3]
    failures: list[tuple[TorchCall, Exception]] = []

    def note_sizes(tensor: torch.Tensor) -> torch.Tensor:
        sizes.extend(size for size in dict.fromkeys(tensor.shape) if size not in sizes)
        return tensor

    for examples in _guesses(shapes, sizes):
        for dtype in _module_dtypes(fn, input_dtypes):
            call = TorchCall(fn, *arguments, dtype, list(zip(examples, input_dtypes, strict=True)))
            with _refusing_draws(call):
                try:
                    with torch.no_grad(), rehearsal.on(), MapArguments(note_sizes):
                        result = call.structured(call.example_inputs())
                except Exception as error:
                    failures.append((call, error))
                    continue
            _require_repeatable(call, tensors_in(result))
            return call, result
    # The function may have refused only the made-up values.
    call, failure = failures[0]
    if (found := trace(call)) is not None:
        return call, found.result
    advice = (
        " Give them static shapes with pt.specify_shape." if any(None in s for s in shapes) else ""
    )
    failure.add_note(f"wrap_torch tried {call} on made-up inputs of {call.examples}.{advice}")
    raise failure


def _require_repeatable(call: TorchCall, results: Sequence[torch.Tensor]) -> None:
    """Raise for draws from any other generator, and for state that each call moves on."""
    # Copies, since a result may be a tensor that the function writes to.
    before = [result.clone() for result in results]
    for first, second in zip(before, try_call(call) or (), strict=False):
        # A GPU may add in another order each time.
        tolerance = torch.finfo(first.dtype).eps ** 0.5 if first.is_floating_point() else 0.0
        if first.is_meta or first.layout is not torch.strided:
            continue
        if first.shape != second.shape or not first.allclose(second, tolerance, tolerance, True):
            raise ValueError(
                f"wrap_torch: {call} gave two results for the same inputs, so its gradient would "
                "not match its value. Call .eval() on a module, or pass noise as an argument."
            )


def _guesses(shapes: Sequence[Shape], sizes: list[int]) -> Iterator[list[tuple[int, ...]]]:
    """`shapes` with each of `sizes` in turn for all unknown lengths. `sizes` may grow meanwhile."""
    for attempt, size in zip(range(_MAX_GUESSES), sizes, strict=False):
        filled = [tuple(size if length is None else length for length in s) for s in shapes]
        if attempt == 0 or (filled != list(shapes) and _is_small(filled)):
            yield filled


def _is_small(shapes: Sequence[Sequence[int]]) -> bool:
    return sum(map(math.prod, shapes)) <= _MAX_GUESSED_ELEMENTS


def _module_dtypes(fn: object, inputs: Sequence[torch.dtype]) -> list[torch.dtype | None]:
    """The dtypes to try a module in: that of NumPy's promotion, and then its own."""
    own = [weight.dtype for weight in weights_of(fn).values() if weight.is_floating_point()]
    if not own:
        return [None]
    real = [dtype for dtype in inputs if dtype.is_floating_point]
    return list(dict.fromkeys([functools.reduce(torch.promote_types, own + real), own[0]]))


@contextlib.contextmanager
def _refusing_draws(call: TorchCall) -> Iterator[None]:
    """Raise if the generator of the CPU, or of a device that `call` has tensors on, moves."""
    watch = _watch(call)
    devices = {call.device, *(x.device for x in (watch.tensors if watch else ()))}
    generators = [(torch.get_rng_state, torch.set_rng_state)]
    for device in (device for device in devices if device.type not in ("cpu", "meta")):
        module = torch.get_device_module(device)
        get, put = module.get_rng_state, module.set_rng_state
        generators.append(
            (functools.partial(get, device=device), functools.partial(put, device=device))
        )
    before = [get() for get, _ in generators]
    yield
    if not all(
        torch.equal(get(), state) for (get, _), state in zip(generators, before, strict=True)
    ):
        for (_, put), state in zip(generators, before, strict=True):
            put(state)
        raise ValueError(
            f"wrap_torch: {call} draws random numbers, so its gradient would not match its value. "
            "Call .eval() on a module with dropout, or pass the noise as an argument."
        )


def result_types(
    call: TorchCall, results: Sequence[torch.Tensor], static: Sequence[Shape]
) -> list[TensorType]:
    """The types of `results`, with the lengths that cannot change from call to call."""
    unknown = [(i, axis) for i, s in enumerate(static) for axis, n in enumerate(s) if n is None]
    shapes: list[Shape] = [tuple(result.shape) for result in results]
    if trace(call) is None or any(call.examples[i][0][axis] == 1 for i, axis in unknown):
        shapes = [(None,) * len(shape) for shape in shapes]
    elif unknown:
        # PyTensor broadcasts an axis of length one only if its type says so.
        shapes = [tuple(1 if n == 1 else None for n in shape) for shape in shapes]
        others = _shapes_on_longer_inputs(call, unknown) if any(1 in s for s in shapes) else ()
        for other in others:
            if list(map(len, other)) == list(map(len, shapes)):
                shapes = [
                    tuple(n if n == m else None for n, m in zip(*pair, strict=True))
                    for pair in zip(shapes, other, strict=True)
                ]
    return [
        TensorType("float32" if x.dtype is torch.bfloat16 else dtypes.name(x.dtype), shape)
        for x, shape in zip(results, shapes, strict=True)
    ]


def _shapes_on_longer_inputs(
    call: TorchCall, unknown: Sequence[tuple[int, int]]
) -> Iterator[list[torch.Size]]:
    """The shapes of the results, for each group of `unknown` axes that the call lets grow."""
    attempt = _traced_results if try_call(call) is None else try_call
    sizes = range(1, len(unknown))
    groups = itertools.chain([unknown], *(itertools.combinations(unknown, n) for n in sizes))
    for group in itertools.islice(groups, _MAX_GROUPINGS):
        for growth in (_GROWTH, 2):
            shapes = [
                tuple(n + growth * ((i, axis) in group) for axis, n in enumerate(shape))
                for i, (shape, _) in enumerate(call.examples)
            ]
            examples = [(s, dtype) for s, (_, dtype) in zip(shapes, call.examples, strict=True)]
            longer = dataclasses.replace(call, examples=examples)
            if (growth == 2 or _is_small(shapes)) and (results := attempt(longer)) is not None:
                yield [result.shape for result in results]
                break


def try_call(call: TorchCall) -> list[torch.Tensor] | None:
    """The results on made-up values, or None if the function refuses those."""
    with contextlib.suppress(Exception), torch.no_grad(), rehearsal.on():
        return call(call.example_inputs())
    return None


def _traced_results(call: TorchCall) -> list[torch.Tensor] | None:
    found = trace(call)
    return None if found is None else tensors_in(found.result)


def trace(call: TorchCall) -> Trace | None:
    """Run the function without data. None if compiled code could not stand for it."""
    captured: dict[int, torch.Tensor] = {}
    results = []

    def note(tensor: torch.Tensor) -> torch.Tensor:
        if not wrappers.is_tracer_stand_in(torch.func.debug_unwrap(tensor)):
            if not torch.is_grad_enabled():
                # An autograd.Function was given the weight itself, where no mode can swap it.
                raise tracing.Untraceable
            captured[id(tensor)] = tensor
        return tensor

    def run(*inputs: torch.Tensor) -> list[torch.Tensor]:
        with MapArguments(note), torch.enable_grad():
            results.append(call.structured(inputs[:-1]))
        return tensors_in(results[0])

    with tracing.LOCK:
        watch = _watch(call)
        try:
            module = inductor.trace_without_data(run, [*call.example_inputs(), torch.zeros(())], {})
        except Exception:
            return None
        finally:
            if watch is not None and watch.has_changed():
                # The function keeps tensors, and must not be left with some that hold no data.
                try_call(call)
    for node in module.graph.find_nodes(op="get_attr"):
        is_literal = all(u.target is torch.ops.aten.lift_fresh_copy.default for u in node.users)
        if not is_literal and id(getattr(module, node.target)) not in captured:
            return None
    tags = {tag for node in module.graph.nodes for tag in getattr(node.target, "tags", ())}
    may_draw = torch.Tag.nondeterministic_seeded in tags
    return Trace(results[0], list(captured.values()), may_draw, inductor.writes_to_a_tensor(module))


def watch_and_trace(call: TorchCall) -> tuple[Watch | None, Trace | None]:
    """A watch on what `call` reads, if it has one, and a trace that holds until that changes."""
    try_call(call)  # which fills any cache that the function has
    watch = _watch(call)
    try_call(call)
    if watch is None or watch.has_changed():
        return None, None
    found = trace(call)
    if found is not None and found.may_draw:
        # The module has been put in training mode since it was wrapped.
        with _refusing_draws(call):
            try_call(call)
    watch = _watch(call)
    reached = set(map(id, watch.tensors if watch else ()))
    if found is None or found.writes or not reached.issuperset(map(id, found.captured)):
        return watch, None
    return watch, found


def _watch(call: TorchCall) -> Watch | None:
    return Watch.of((call.fn, call.args, call.kwargs))
