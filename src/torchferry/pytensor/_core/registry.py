"""Lowerings: what one is, how the one for an Op is found, and how its results are checked."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeVar

import torch
from pytensor.graph.op import Op

from torchferry import _errors
from torchferry._rules.watch import Watch
from torchferry.pytensor._core import forms
from torchferry.pytensor._core.context import Context, UnknownClosure
from torchferry.pytensor._core.types import Node, StepFunction, Value

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Kernel:
    """The torch code for one node, and what the linker must know about it.

    Parameters
    ----------
    run : callable
        Takes one value per input of the node, and returns a tensor, or a sequence of one
        tensor per output. It must not write to its arguments.
    host_inputs : collection of int
        Positions of the inputs, such as sizes and axes, that `run` wants as NumPy values.
    traceable : bool
        False keeps `run` out of compiled code. It must be False if `run` reads the values in a
        tensor, has side effects, or gives a shape that depends on such values.
    autograd : bool
        False takes gradients from the Op's own PyTensor gradient, not from the calls in `run`.
    static_inputs : collection of int
        Positions of the inputs that `run` takes in either form: as NumPy values if they follow
        from shapes and constants alone, else as tensors.

    Examples
    --------
    >>> import torch
    >>> kernel = Kernel(lambda x, axis: x.flip(int(axis)), host_inputs=[1])
    >>> kernel.run(torch.arange(3), 0)
    tensor([2, 1, 0])
    """

    run: Callable[..., Any]
    host_inputs: Collection[int] = ()
    traceable: bool = True
    autograd: bool = True
    static_inputs: Collection[int] = ()


@dataclasses.dataclass(frozen=True)
class CapturingKernel(Kernel):
    """A kernel whose `run` takes the current values of `captured` before the node's inputs."""

    captured: Sequence[torch.Tensor] = ()


Lowering = Callable[[Node, Context], Kernel | Callable[..., Any] | None]

LOWERINGS: dict[type | str, Lowering] = {}


def register_lowering(op_type: type) -> Callable[[Lowering], Lowering]:
    """Teach the linker to run a class of Op in torch.

    The decorated function is called once per node, as ``lowering(node, context)``, where
    ``context.device`` is the function's device. It returns a function of tensors, a `Kernel`,
    or None to let this node fall back. Results are cast to the node's declared dtypes.

    Parameters
    ----------
    op_type : type
        A subclass of ``Op``. The lowering of a ``ScalarOp`` is given whole tensors. Subclasses
        inherit a lowering unless they define their own ``perform`` or ``impl``.

    Examples
    --------
    >>> import pytensor, pytensor.tensor as pt
    >>> class Twice(pytensor.graph.Op):
    ...     itypes = otypes = [pt.dvector]
    ...     def perform(self, node, inputs, outputs):
    ...         outputs[0][0] = 2 * inputs[0]
    >>> @register_lowering(Twice)
    ... def lower_twice(node, context):
    ...     return lambda x: x + x
    >>> x = pt.dvector()
    >>> pytensor.function([x], Twice()(x), mode="TORCHFERRY")([1.0, 2.0])
    array([2., 4.])
    """
    if not isinstance(op_type, type):
        raise TypeError(
            f"register_lowering: op_type is {op_type!r}, not a class. Pass type(op) instead."
        )
    return _register(op_type)


def lowers(*names: str) -> Callable[[Lowering], Lowering]:
    """Register a built-in lowering under names that `qualified_name` gives."""
    return _register(*names)


def _register(*keys: type | str) -> Callable[[Lowering], Lowering]:
    def register(lowering: Lowering) -> Lowering:
        LOWERINGS.update(dict.fromkeys(keys, lowering))
        return lowering

    return register


def qualified_name(op_type: type) -> str | None:
    """A name such as ``"tensor.Cholesky"`` for an Op of PyTensor, of PyMC or of our own.

    Classes move between modules from one PyTensor to the next, but keep their subpackage.
    Going by name also spares importing PyMC.
    """
    package, *modules = op_type.__module__.split(".")
    if package == "pytensor" and modules:
        return f"{modules[0]}.{op_type.__name__}"
    return f"{package}.{op_type.__name__}" if package in ("pymc", "torchferry") else None


def find(op_type: type, table: Mapping[Any, T]) -> T | None:
    """The entry for `op_type`, or for the base class whose computation it inherits."""
    for base in op_type.__mro__:
        for key in (base, qualified_name(base)):
            if key in table:
                return table[key]
        if "perform" in vars(base) or "impl" in vars(base):
            break
    return None


def lower(node: Node, context: Context) -> Kernel | None:
    """The kernel of `node`, or None if it has none."""
    lowering = find(type(node.op), LOWERINGS)
    if lowering is None:
        return None
    found = lowering(node, context)
    kernel = found if found is None or isinstance(found, Kernel) else Kernel(found)
    is_users = any(LOWERINGS.get(base) is lowering for base in type(node.op).__mro__)
    return _watched(kernel, node.op, context) if kernel and is_users else kernel


def _watched(kernel: Kernel, op: Op, context: Context) -> Kernel:
    """A user's `kernel`, which is traced only if a change to what it reads will be noticed."""
    watch = None
    if kernel.traceable and context.watches_user_code:
        watch = Watch.of(kernel.run, tensor_values=True)
    context.findings.unknown_closures.append(UnknownClosure(op, watch))
    if watch is None:
        return dataclasses.replace(kernel, traceable=False)
    context.findings.watches[watch] = watch
    return kernel


def as_step_function(kernel: Kernel, node: Node, *, check_ndim: bool = True) -> StepFunction:
    """`kernel.run`, made to return one value of the declared type for each output."""
    run = kernel.run
    declared = [
        (forms.dtype_of(out), out.type.ndim) if forms.is_dense(out) else None
        for out in node.outputs
    ]

    def conform(result: Value, expected: tuple[torch.dtype, int] | None) -> Value:
        if expected is None:
            return result
        dtype, ndim = expected
        if isinstance(result, torch.Tensor) and (result.ndim == ndim or not check_ndim):
            return forms.cast(result, dtype)
        found = f"{result.ndim}-D" if isinstance(result, torch.Tensor) else "of type"
        raise TypeError(
            f"torchferry.pytensor: the lowering of {node.op} must return a {ndim}-D tensor, "
            f"but its result is {found} {_errors.type_name(result)}."
        )

    def step(*values: Value) -> list[Value]:
        results = run(*values)
        if not isinstance(results, (list, tuple)) or declared == [None]:
            results = (results,)
        if len(results) != len(declared):
            raise TypeError(
                f"torchferry.pytensor: the lowering of {node.op} must return {len(declared)} "
                f"results, but returned {len(results)}."
            )
        return list(map(conform, results, declared))

    return step
