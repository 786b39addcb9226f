"""`wrap_torch`: from a call on PyTensor variables to a TorchOp with the right output types."""

import contextlib
import functools
from collections.abc import Callable, Mapping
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

from torchferry import _errors, _tree
from torchferry._api import to_numpy
from torchferry.pytensor._core import forms
from torchferry.pytensor._core.types import Var
from torchferry.pytensor._wrap.call import Placeholder, refuse_training, weights_of
from torchferry.pytensor._wrap.op import TorchOp
from torchferry.pytensor._wrap.probing import Shape, find_working_call, result_types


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
    refuse_training(fn)
    inputs: list[Var] = []

    def mark(leaf: object) -> object:
        if not isinstance(leaf, (Variable, np.ndarray)):
            return leaf
        if isinstance(leaf, Variable) and not forms.is_dense(leaf):
            raise TypeError(f"wrap_torch: {leaf} is of type {leaf.type}. Pass dense tensors only.")
        inputs.append(pt.as_tensor_variable(leaf))
        return Placeholder(len(inputs) - 1)

    arguments = _tree.map_leaves(mark, (args, kwargs, params))
    static = [_static_shape(variable) for variable in inputs]
    shapes = list(map(_current_shape, inputs, static))
    call, result = find_working_call(fn, arguments, shapes, list(map(forms.dtype_of, inputs)))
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
    op = TorchOp(call, result_types(call, tensors, static))
    outputs = iter(op.make_node(*inputs).outputs)
    return flat.unflatten(None if leaf is None else next(outputs) for leaf in flat.leaves)


def _static_shape(variable: Var) -> Shape:
    declared: Shape = variable.type.shape
    if None not in declared:
        return declared
    return tuple(infer_static_shape(shape_of(variable))[1])


def _current_shape(variable: Var, static: Shape) -> Shape:
    """The shape that `variable` has now, as far as shared variables and constants determine it."""
    if None in static:
        with contextlib.suppress(MissingInputError), config.change_flags(cxx=""):
            return tuple(shape_of(variable).eval(mode=Mode("py", "fast_compile")).tolist())
    return static
