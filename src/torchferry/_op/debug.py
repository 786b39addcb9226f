"""debug_callback."""

from collections.abc import Callable

import torch

from torchferry._compat import dispatcher
from torchferry._errors import a_type
from torchferry._op import arguments
from torchferry._op.calls import keys, structure
from torchferry._op.calls.call import Call
from torchferry._op.dispatcher import callback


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
        from torchferry._op import traced

        return traced.debug_callback(fn, args, kwargs)
    if not callable(fn):
        raise TypeError(f"debug_callback: fn must be callable, but it is {a_type(fn)}.")
    dispatcher.hide_from_dynamo(debug_callback)
    splitter = structure.Splitter()
    layout = arguments.split_callback(splitter, fn, args, kwargs)
    call = Call(callback.callback_definition(), layout, objects=splitter.objects)
    if dispatcher.is_needed(splitter.tensors):
        keys.dispatch(call, splitter.tensors)
    else:
        callback.run(call, splitter.tensors)
    return None
