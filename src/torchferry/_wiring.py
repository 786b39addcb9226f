"""Hands the C core the Python objects that it calls."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import torch

from torchferry import _memory, _tree
from torchferry._compat import exchange, libtorch, modes, wrappers
from torchferry._compat import tensors as compat_tensors
from torchferry._containers import open_node
from torchferry._convert import to_numpy, to_torch
from torchferry._convert.devices import Transfer
from torchferry._errors import Refusal
from torchferry._memory import holds
from torchferry._memory.batches import pool
from torchferry._native import core as native
from torchferry._readers.libraries import images
from torchferry._rules import dtypes, transforms
from torchferry._rules.layout import padding
from torchferry._rules.options import CPU, Options, parse
from torchferry._rules.promotion import promote

# What converts a leaf that the core does not, and what finishes the structure after that.
_Fallback: TypeAlias = tuple[Callable[[Any], Any], Callable[[Any], Any]]

_NUMPY_DEFAULTS = parse("to_numpy", dict.fromkeys(["dtype", "copy"]))
_TORCH_DEFAULTS = parse(
    "to_torch", dict.fromkeys(["dtype", "device", "copy", "fill_value", "pad", "dtypes"])
)


def configure() -> None:
    """Make the C core ready. It refuses every call until this has run."""
    index = {None: 255} | {dtype: i for i, dtype in enumerate(native.DTYPES)}
    names = [*map(dtypes.name, native.DTYPES), bool, int, float, complex]
    names += [dtypes.TO_NUMPY[dtype].type for dtype in native.DTYPES]
    native.configure(
        probes=modes.PROBES,
        forward_level=wrappers.forward_ad_level,
        open_node=open_node,
        refusal_type=Refusal,
        refuse_nesting=_tree.refuse_nesting,
        shared=_memory.ACTIVE,
        shared_view=_memory.shared_view,
        check_source=_memory.check_source,
        libtorch=(functions := libtorch.find([dtypes.name(dtype) for dtype in native.DTYPES])),
        exchange=None if functions else exchange.find(),
        storage_layout=holds.storage_layout,
        watch_if_shared=holds.watch_if_shared,
        dtype_names={name: dtypes.torch_dtype(name) for name in names},
        promotion=bytes(index[promote(a, b)] for a in native.DTYPES for b in native.DTYPES),
        width_for=padding.width_for,
        allocators=_allocators(),
        empty_on_cpu=compat_tensors.empty_on_cpu,
        pooled_empty=pool.empty,
        pooled_bytes=pool.empty.min_bytes,
        pixels_of=images.pixels_of,
        numpy_fallback=_numpy_fallback,
        torch_fallback=_torch_fallback,
    )


def _allocators() -> tuple[Callable[..., torch.Tensor], ...]:
    """``new_empty`` needs no keywords, which take a sixth of the time of ``torch.empty``."""
    with transforms.suspended():
        return tuple(torch.empty(0, dtype=dtype, device=CPU).new_empty for dtype in native.DTYPES)


def _options(defaults: Options, dtype: object, copy: bool | None) -> Options:
    if dtype is None and copy is None:
        return defaults
    arguments = dict.fromkeys(defaults.keywords) | {"dtype": dtype, "copy": copy}
    return parse(defaults.function, arguments)


def _numpy_fallback(dtype: object, copy: bool | None) -> _Fallback:
    options = _options(_NUMPY_DEFAULTS, dtype, copy)
    transfer = Transfer(CPU, functools.partial(to_numpy.leaf, options.copied()))
    return functools.partial(to_numpy.leaf, options, transfer=transfer), transfer.complete


def _torch_fallback(dtype: object, copy: bool | None) -> _Fallback:
    options = _options(_TORCH_DEFAULTS, dtype, copy)
    return functools.partial(to_torch.leaf, options), lambda tree: tree
