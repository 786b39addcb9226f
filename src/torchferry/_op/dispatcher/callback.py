"""The operator of debug_callback, which has an effect and no result."""

import functools
from collections.abc import Sequence

import numpy as np
import torch

from torchferry._api import to_numpy
from torchferry._compat import dispatcher
from torchferry._op.calls import definition as definitions
from torchferry._op.calls import keys, structure
from torchferry._op.calls.call import Call
from torchferry._op.calls.definition import Definition
from torchferry._op.dispatcher import operators, transforms


def callback_definition() -> Definition:
    """The op that all callbacks are calls of."""
    with definitions.lock:
        return _define()


def run(call: Call, tensors: Sequence[torch.Tensor]) -> None:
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
    run(keys.lookup(key), tensors)


def _fake_kernel(tensors: Sequence[torch.Tensor], key: str) -> None:
    keys.keep_for_graph(keys.lookup(key))


def _transform_kernel(tensors: Sequence[torch.Tensor], key: str) -> None:
    transforms.through_transform(tensors, key)


@functools.cache
def _define() -> Definition:
    name = "debug_callback"
    library = operators.library()
    dispatcher.hide_from_dynamo(_real_kernel)
    dispatcher.require_effects()
    # Tracers run an op at once if its inputs are constants, unless it is nondeterministic.
    tags = (torch.Tag.cudagraph_unsafe, torch.Tag.nondeterministic_seeded)
    # TorchScript drops a call with no result, unless its alias analysis is conservative.
    library.define(f"{name}(Tensor[] tensors, str call) -> ()", "CONSERVATIVE", tags=tags)
    library.impl(name, _real_kernel, "CompositeExplicitAutograd")
    library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    library.impl(name, _transform_kernel, "FuncTorchDynamicLayerFrontMode")
    torch.library.register_fake(f"torchferry::{name}", _fake_kernel, lib=library)
    dispatcher.register_ordered_effect(torch.ops.torchferry.debug_callback.default)
    definition = Definition(name, run, version="1", has_outputs=False)
    definition.operator_name = name
    definitions.register(definition)
    return definition
