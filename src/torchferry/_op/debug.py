"""debug_callback."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from torchferry import _tree
from torchferry._api import to_numpy
from torchferry._compat import ops as compat_ops
from torchferry._errors import type_name
from torchferry._op import call as calls
from torchferry._op import definition as definitions
from torchferry._op import dispatch, layout, transforms
from torchferry._op.call import Call
from torchferry._op.definition import Definition


def debug_callback(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    """Call `fn` on NumPy values for its effect, under any transform or compiler.

    Under ``vmap`` it is called once per example, in order, unless no argument is batched.
    The compiler neither drops nor reorders the calls. No gradient flows through them.

    Parameters
    ----------
    fn : callable
        What to call. Its result is ignored.
    *args, **kwargs
        Its arguments. Tensors, at any depth, arrive as arrays that `fn` may keep.

    Examples
    --------
    >>> import torch, torchferry
    >>> def double(x):
    ...     torchferry.debug_callback(print, "x is", x)
    ...     return 2 * x
    >>> _ = torch.vmap(double)(torch.tensor([[1, 2], [3, 4]]))
    x is [1 2]
    x is [3 4]
    """
    if torch.compiler.is_dynamo_compiling():
        description, splitter = _describe(fn, args, kwargs)
        objects = tuple(splitter.objects)
        key = calls.key_for_dynamo(_revision(), description, calls.NO_KEYWORDS, objects)
        torch.ops.torchferry.debug_callback.default(splitter.tensors, key)
    elif callable(fn):
        _hide_from_dynamo()
        _invoke(fn, args, kwargs)
    else:
        raise TypeError(f"debug_callback: fn must be callable, but it is a {type_name(fn)}.")


def _describe(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[layout.Layout, layout.Splitter]:
    splitter = layout.Splitter()
    description = (
        "tuple",
        splitter.refer(fn),
        ("tuple", *[_split(splitter, arg) for arg in args]),
        ("dict", *[(key, _split(splitter, value)) for key, value in kwargs.items()]),
    )
    return description, splitter


def _split(splitter: layout.Splitter, x: Any) -> layout.Layout:
    # The callback may write to a list or a dict, so it must get that one and not a copy.
    if isinstance(x, (list, dict)) and not _holds_tensor(x, set()):
        return splitter.refer(x)
    # Dynamo turns NumPy code into torch code, so an array may exist only as a tensor.
    return splitter.split(x, arrays_as_tensors=torch.compiler.is_dynamo_compiling())


def _holds_tensor(x: Any, seen: set[int], depth: int = 0) -> bool:
    if depth > _tree.MAX_DEPTH:
        return True  # for the Splitter to refuse
    if isinstance(x, (list, tuple, dict)):
        if not torch.compiler.is_dynamo_compiling():
            if id(x) in seen:
                return False
            seen.add(id(x))
        items = x.values() if isinstance(x, dict) else x
        # Not any(), which the Dynamo of torch 2.9 cannot trace under vmap.
        return sum([_holds_tensor(v, seen, depth + 1) for v in items]) > 0
    splitter = layout.Splitter()
    if not isinstance(x, (np.ndarray, np.generic)):
        splitter.split(x, arrays_as_tensors=False)
    return len(splitter.tensors) > 0


def _invoke(fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    description, splitter = _describe(fn, args, kwargs)
    if compat_ops.needs_dispatcher(splitter.tensors):
        call = Call(_definition(), description, objects=splitter.objects)
        call = calls.intern(call, torch.compiler.is_exporting())
        call.dispatch(splitter.tensors)
    else:
        _run(description, splitter.objects, 0, splitter.tensors)


def _run(
    description: layout.Layout, objects: Any, batch: int, tensors: Sequence[torch.Tensor]
) -> None:
    # Copies, since compiled code reuses the memory of its tensors.
    arrays = [to_numpy(tensor, copy=True) for tensor in tensors]
    loop = np.broadcast_shapes(*[array.shape[:batch] for array in arrays]) if batch else ()
    for index in np.ndindex(loop):
        example = (
            np.broadcast_to(array, loop + array.shape[batch:])[(*index, ...)].copy()
            for array in arrays
        )
        fn, args, kwargs = layout.join(description, example if batch else iter(arrays), objects)
        fn(*args, **kwargs)


def _real_kernel(tensors: Sequence[torch.Tensor], key: str) -> None:
    call = calls.lookup(key)
    _run(call.args, call.objects, call.batch, tensors)


def _transform_kernel(tensors: Sequence[torch.Tensor], key: str) -> None:
    transforms.through_transform(tensors, key)


@compat_ops.constant_under_dynamo
def _revision() -> str:
    return _definition().revision


@functools.cache
def _hide_from_dynamo() -> None:
    for function in (_invoke, _real_kernel, _revision, calls.key_for_dynamo):
        compat_ops.hide_from_dynamo(function)


def _definition() -> Definition:
    with dispatch.lock:
        return _define()


@functools.cache
def _define() -> Definition:
    name = "debug_callback"
    library = dispatch.library()
    # Tracers run an op at once if its inputs are constants, unless it is nondeterministic.
    tags = (torch.Tag.cudagraph_unsafe, torch.Tag.nondeterministic_seeded)
    library.define(f"{name}(Tensor[] tensors, str call) -> ()", tags=tags)
    library.impl(name, _real_kernel, "CompositeExplicitAutograd")
    library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    library.impl(name, _transform_kernel, "FuncTorchDynamicLayerFrontMode")
    torch.library.register_fake(f"torchferry::{name}", lambda tensors, key: None, lib=library)
    _hide_from_dynamo()
    definition = Definition(name, debug_callback, version="1", has_outputs=False)
    definition.overload = torch.ops.torchferry.debug_callback.default
    compat_ops.register_ordered_effect(definition.overload)
    definitions.register(definition)
    return definition
