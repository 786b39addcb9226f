"""debug_callback."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import torch

from torchferry._api import to_numpy
from torchferry._compat import dispatcher
from torchferry._errors import a_type
from torchferry._op import arguments, dispatch, stored, structure
from torchferry._op import definition as definitions
from torchferry._op.call import Call
from torchferry._op.definition import Definition


def debug_callback(fn: Callable[..., object], /, *args: object, **kwargs: object) -> None:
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
        from torchferry._compile import op as traced

        return traced.debug_callback(fn, args, kwargs)
    if not callable(fn):
        raise TypeError(f"debug_callback: fn must be callable, but it is {a_type(fn)}.")
    splitter = structure.Splitter()
    layout = arguments.split_callback(splitter, fn, args, kwargs)
    call = Call(callback_definition(), layout, objects=splitter.objects)
    if dispatcher.is_needed(splitter.tensors):
        stored.dispatch(call, splitter.tensors)
    else:
        _run(call, splitter.tensors)
    return None


def callback_definition() -> Definition:
    """The op that all callbacks are calls of."""
    with definitions.lock:
        return _define()


def _run(call: Call, tensors: Sequence[torch.Tensor]) -> None:
    # Copies, since compiled code reuses the memory of its tensors.
    arrays = [to_numpy(tensor, copy=True) for tensor in tensors]
    batch = call.batch
    loop = np.broadcast_shapes(*[array.shape[:batch] for array in arrays]) if batch else ()
    for index in np.ndindex(loop):
        example = (
            np.broadcast_to(array, loop + array.shape[batch:])[(*index, ...)].copy()
            for array in arrays
        )
        fn, args, kwargs = structure.join(
            call.args, example if batch else iter(arrays), call.objects
        )
        fn(*args, **kwargs)


def _real_kernel(tensors: Sequence[torch.Tensor], key: str) -> None:
    _run(stored.lookup(key), tensors)


def _transform_kernel(tensors: Sequence[torch.Tensor], key: str) -> None:
    dispatch.through_transform(tensors, key)


@functools.cache
def _define() -> Definition:
    name = "debug_callback"
    library = dispatch.library()
    dispatcher.hide_from_dynamo(debug_callback, _real_kernel)
    dispatcher.require_effects()
    # Tracers run an op at once if its inputs are constants, unless it is nondeterministic.
    tags = (torch.Tag.cudagraph_unsafe, torch.Tag.nondeterministic_seeded)
    # TorchScript drops a call with no result, unless its alias analysis is conservative.
    library.define(f"{name}(Tensor[] tensors, str call) -> ()", "CONSERVATIVE", tags=tags)
    library.impl(name, _real_kernel, "CompositeExplicitAutograd")
    library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    library.impl(name, _transform_kernel, "FuncTorchDynamicLayerFrontMode")
    torch.library.register_fake(f"torchferry::{name}", lambda tensors, key: None, lib=library)
    dispatcher.register_ordered_effect(torch.ops.torchferry.debug_callback.default)
    definition = Definition(name, debug_callback, version="1", has_outputs=False)
    definition.operator_name = name
    definitions.revise(definition)
    return definition
