"""`wrap_torch`: from a call on PyTensor variables to a TorchOp with the right output types."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
import torch
from pytensor.compile.mode import Mode
from pytensor.configdefaults import config
from pytensor.graph.basic import Variable
from pytensor.graph.utils import MissingInputError
from pytensor.tensor.basic import infer_static_shape
from pytensor.tensor.shape import shape as shape_of
from pytensor.tensor.shape import specify_shape
from pytensor.tensor.type import TensorType

from torchferry import _errors, _tree
from torchferry._api import to_numpy
from torchferry.pytensor import _tensors
from torchferry.pytensor._captured import MapArguments
from torchferry.pytensor._torch_call import Placeholder, TorchCall, weights_of
from torchferry.pytensor._torch_op import TorchOp
from torchferry.pytensor._types import Var

_Shape = tuple[int | None, ...]

# Limits on the search for sizes that the function accepts, where the graph does not give them.
_MAX_GUESSES = 16
_MAX_GUESSED_ELEMENTS = 2**24


def wrap_torch(fn_or_module: Callable[..., Any]) -> Callable[..., Any]:
    """Make a torch function or module callable on PyTensor variables.

    The results have derivatives of every order and can be vectorized. A `TorchLinker` compiles the
    torch code together with the graph. The C, Numba and Python backends call it eagerly.

    Parameters
    ----------
    fn_or_module : callable
        Takes tensors, and returns a tensor or containers of them. It must be deterministic, so
        put a module in evaluation mode. It is tried on made-up values to learn its output types.

    Returns
    -------
    callable
        ``f(*variables, params=None, **keywords)``. Variables and arrays, also inside containers,
        reach the function as tensors, and other arguments as they are. `params` maps names of a
        module's parameters to variables that replace them.

    Examples
    --------
    >>> import pytensor, pytensor.tensor as pt, torch
    >>> x = pt.dvector("x")
    >>> total = wrap_torch(torch.logsumexp)(x, dim=0)
    >>> pytensor.function([x], pytensor.grad(total, x), mode="TORCHFERRY")([3.0, 3.0])
    array([0.5, 0.5])
    """
    if not callable(fn_or_module):
        raise TypeError(
            f"wrap_torch: got {_errors.type_name(fn_or_module)}, which cannot be called. "
            "Pass a function or a torch.nn.Module."
        )

    def wrapped(*args: object, params: Mapping[str, object] | None = None, **kwargs: object) -> Any:
        return _apply(fn_or_module, args, kwargs, _checked_params(fn_or_module, params))

    if isinstance(fn_or_module, torch.nn.Module):
        return wrapped
    return functools.update_wrapper(wrapped, fn_or_module, updated=())


def _checked_params(fn: object, params: Mapping[str, object] | None) -> dict[str, Var]:
    """Each of `params` as a variable with the shape of the weight that it replaces."""
    if params is None:
        return {}
    if not isinstance(params, Mapping):
        raise TypeError(f"wrap_torch: params must be a mapping, not {_errors.type_name(params)}.")
    if params and not isinstance(fn, torch.nn.Module):
        raise TypeError("wrap_torch: params= needs a torch.nn.Module. Pass them as arguments.")
    weights = weights_of(fn)
    names: dict[int, str] = {}
    checked = {}
    for name, value in params.items():
        if name not in weights:
            raise ValueError(f"wrap_torch: params has {name!r}. The module has {list(weights)}.")
        if (other := names.setdefault(id(weights[name]), name)) != name:
            raise ValueError(f"wrap_torch: {other!r} and {name!r} are one weight. Pass only one.")
        variable, shape = pt.as_tensor_variable(to_numpy(value)), tuple(weights[name].shape)
        if not variable.type.is_super(variable.type.clone(shape=shape)):
            raise ValueError(
                f"wrap_torch: params[{name!r}] has shape {variable.type.shape}, and the module's "
                f"has {shape}. Give the variable that shape."
            )
        checked[name] = specify_shape(variable, shape)
    return checked


def _apply(
    fn: Callable[..., Any],
    args: tuple[object, ...],
    kwargs: dict[str, object],
    params: dict[str, Var],
) -> object:
    _refuse_training(fn)
    inputs: list[Var] = []

    def mark(leaf: object) -> object:
        if not isinstance(leaf, (Variable, np.ndarray)):
            return leaf
        if isinstance(leaf, Variable) and not _tensors.is_dense(leaf):
            raise TypeError(f"wrap_torch: {leaf} is of type {leaf.type}. Pass dense tensors only.")
        inputs.append(pt.as_tensor_variable(leaf))
        return Placeholder(len(inputs) - 1)

    arguments = _tree.map_leaves(mark, (args, kwargs, params))
    static = [_static_shape(variable) for variable in inputs]
    call, result = _find_working_call(fn, arguments, inputs, static)
    flat = _tree.flatten(result)
    for path, leaf in zip(flat.paths, flat.leaves, strict=True):
        if leaf is not None and not isinstance(leaf, torch.Tensor):
            raise TypeError(
                f"wrap_torch: result{_errors.format_path(path)} of {call} is of type "
                f"{_errors.type_name(leaf)}. Return tensors, so that gradients can follow them."
            )
    tensors = [leaf for leaf in flat.leaves if leaf is not None]
    if not tensors:
        raise TypeError(f"wrap_torch: {call} returned no tensor. Return at least one.")
    op = TorchOp(call, _result_types(call, tensors, static))
    outputs = iter(op.make_node(*inputs).outputs)
    return flat.unflatten(None if leaf is None else next(outputs) for leaf in flat.leaves)


def _refuse_training(fn: object) -> None:
    for name, module in fn.named_modules() if isinstance(fn, torch.nn.Module) else ():
        if module.training and getattr(module, "track_running_stats", False):
            raise ValueError(
                f"wrap_torch: {name or 'the module'} ({type(module).__name__}) is in training "
                "mode, so each call would change its statistics. Call .eval() on the module first."
            )


def _static_shape(variable: Var) -> _Shape:
    declared: _Shape = variable.type.shape
    if None not in declared:
        return declared
    return tuple(infer_static_shape(shape_of(variable))[1])


def _current_shape(variable: Var, static: _Shape) -> _Shape:
    """The shape that `variable` has now, as far as shared variables and constants determine it."""
    if None in static:
        with contextlib.suppress(MissingInputError), config.change_flags(cxx=""):
            return tuple(shape_of(variable).eval(mode=Mode("py", "fast_compile")).tolist())
    return static


def _find_working_call(
    fn: Callable[..., Any],
    arguments: tuple[tuple[object, ...], dict[str, object], dict[str, Placeholder]],
    inputs: Sequence[Var],
    static: Sequence[_Shape],
) -> tuple[TorchCall, object]:
    """A call of `fn` that works on made-up inputs, and its result."""
    shapes = list(map(_current_shape, inputs, static))
    dtypes = list(map(_tensors.dtype_of, inputs))
    # The sizes of the tensors that a failed run meets, such as weights, are the next guesses.
    sizes = [3]
    failures: list[tuple[TorchCall, Exception]] = []

    def note_sizes(tensor: torch.Tensor) -> torch.Tensor:
        sizes.extend(size for size in dict.fromkeys(tensor.shape) if size not in sizes)
        return tensor

    for examples in _guesses(shapes, sizes):
        for dtype in _module_dtypes(fn, dtypes):
            call = TorchCall(fn, *arguments, dtype, list(zip(examples, dtypes, strict=True)))
            with _refusing_draws(call):
                try:
                    with torch.no_grad(), MapArguments(note_sizes):
                        return call, call.structured(call.example_inputs())
                except Exception as error:
                    failures.append((call, error))
    # The function may have refused only the made-up values.
    call, failure = failures[0]
    if (trace := call.trace()) is not None:
        return call, trace.result
    advice = (
        " Give them static shapes with pt.specify_shape." if any(None in s for s in shapes) else ""
    )
    failure.add_note(f"wrap_torch tried {call} on made-up inputs of {call.examples}.{advice}")
    raise failure


def _guesses(shapes: Sequence[_Shape], sizes: list[int]) -> Iterator[list[tuple[int, ...]]]:
    """`shapes` with each of `sizes` in turn for all unknown lengths. `sizes` may grow meanwhile."""
    for attempt, size in zip(range(_MAX_GUESSES), sizes, strict=False):
        filled = [tuple(size if length is None else length for length in s) for s in shapes]
        if attempt == 0 or (
            filled != list(shapes) and sum(map(math.prod, filled)) <= _MAX_GUESSED_ELEMENTS
        ):
            yield filled


def _module_dtypes(fn: object, inputs: Sequence[torch.dtype]) -> list[torch.dtype | None]:
    """The dtypes to try a module in: that of NumPy's promotion, and then its own."""
    own = [weight.dtype for weight in weights_of(fn).values() if weight.is_floating_point()]
    if not own:
        return [None]
    real = [dtype for dtype in inputs if dtype.is_floating_point]
    return list(dict.fromkeys([functools.reduce(torch.promote_types, own + real), own[0]]))


@contextlib.contextmanager
def _refusing_draws(call: TorchCall) -> Iterator[None]:
    before = torch.get_rng_state()
    yield
    if not torch.equal(before, torch.get_rng_state()):
        torch.set_rng_state(before)
        raise ValueError(
            f"wrap_torch: {call} draws random numbers, so its gradient would not match its value. "
            "Call .eval() on a module with dropout, or pass the noise as an argument."
        )


def _result_types(
    call: TorchCall, results: Sequence[torch.Tensor], static: Sequence[_Shape]
) -> list[TensorType]:
    """The types of `results`, with the lengths that cannot change from call to call."""
    follows_shapes = call.trace() is not None
    unknown = {
        length
        for (example, _), shape in zip(call.examples, static, strict=True)
        for length, declared in zip(example, shape, strict=True)
        if declared is None
    }

    def is_fixed(length: int) -> bool:
        # PyTensor broadcasts an axis of length one only if its type says so.
        return follows_shapes and (not unknown or (length == 1 and 1 not in unknown))

    return [
        TensorType(
            "float32"
            if result.dtype is torch.bfloat16
            else str(result.dtype).removeprefix("torch."),
            [length if is_fixed(length) else None for length in result.shape],
        )
        for result in results
    ]
