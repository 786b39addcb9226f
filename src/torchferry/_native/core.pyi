from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from torchferry._compat.exchange import Exchange
from torchferry._compat.libtorch import Libtorch
from torchferry._compat.storage import HookLayout, Layout
from torchferry._rules.layout.padding import Pad

_Fallback: TypeAlias = Callable[[Any, Any], tuple[Callable[[Any], Any], Callable[[Any], Any]]]

DTYPES: tuple[torch.dtype, ...]
"""The dtypes that the core reads and writes."""

def configure(
    *,
    probes: tuple[Callable[[], object], ...],
    forward_level: Callable[[], int],
    open_node: Callable[[Any], tuple[Any, Any, Any] | None],
    refusal_type: type[Exception],
    refuse_nesting: Callable[[Any, bool], NoReturn],
    shared: dict[int, Any],
    shared_view: Callable[[torch.Tensor], Any],
    check_source: Callable[[NDArray[Any]], None],
    libtorch: Libtorch | None,
    exchange: Exchange | None,
    storage_layout: Callable[[], Layout | None],
    watch_if_shared: Callable[[torch.UntypedStorage], bool],
    dtype_names: dict[Any, torch.dtype],
    promotion: bytes,
    width_for: Callable[[Pad, int], int],
    allocators: tuple[Callable[..., torch.Tensor], ...],
    empty_on_cpu: Callable[..., torch.Tensor] | None,
    pooled_empty: Callable[..., torch.Tensor],
    pooled_bytes: int,
    pixels_of: Callable[[Any], NDArray[Any] | None],
    numpy_fallback: _Fallback,
    torch_fallback: _Fallback,
) -> None:
    """Give the core what it calls.

    If any of `probes` is true, a transform, a tracer or a mode is on, and the core declines.
    `shared_view` is asked about each tensor while `shared` is not empty.
    Without `libtorch`, the core reads tensors through `exchange`, and shares none.
    `storage_layout` is called before the first hold, and `watch_if_shared` for a storage whose
    memory is not from torch's CPU allocator.
    `promotion` is a square table of indices into DTYPES, with 255 for "none".
    `empty_on_cpu`, if torch has it, makes a tensor from sizes, strides and a dtype. Otherwise
    `allocators` make a CPU tensor of each of DTYPES from its sizes, and `pooled_empty` allocates
    results of `pooled_bytes` or more. `pixels_of` gives a new array if its argument is an image.
    A fallback is called with dtype= and copy= at the first leaf that the core does not convert.
    It gives a function for such leaves, and one for the finished structure.
    """

def build(
    data: Any,
    /,
    *,
    dtype: object = None,
    pad: object = None,
    arrangement: Pad | None = None,
    jagged: bool = False,
    empty: Callable[..., torch.Tensor] | None = None,
    real: torch.dtype | None = None,
    declines_tensors: bool = False,
    even: bool = False,
    widths: Callable[[tuple[int, ...]], Sequence[int]] | None = None,
) -> Any:
    """A CPU tensor from lists and tuples of numbers, arrays and tensors. None if it declines.

    It is NotImplemented if the core has not looked at `data`, because of a mode or an option.
    Where it has applied `arrangement`, it gives the tensor and a dict of the fields beside it.
    That acts on the first axis of a sample. With `even`, samples that differ in another are
    declined. `widths` gives the shape of a padded sample from the least one that holds each.

    With `jagged`, the rows are joined end to end. `real` stands in for the default dtype.
    `empty` stands in for torch.empty, for results of its ``min_bytes`` or more if it has that
    attribute. It must give a contiguous CPU tensor.
    """

def can_allocate(size: float, /) -> bool:
    """Whether this process could have `size` more bytes."""

def can_hold() -> bool:
    """Whether `view_storage` works with this torch. The first call runs a self-test."""

def checksum(array: NDArray[Any], /) -> int:
    """64 bits that depend on each byte of a C-contiguous array, and on its place."""

def columns(samples: Sequence[Any], /) -> Any:
    """Dicts with the same str keys as a dict of lists, or rows of one length as a list of tuples.

    The rows are all lists or all tuples. It is None for any other samples.
    """

def copy_pixels(export: object, out: NDArray[Any], /) -> bool:
    """Copy a Pillow image from the capsule of its Arrow array. `out` has its shape and dtype.

    False if the export is not laid out as expected.
    """

def describe_region(address: int, /) -> tuple[int, int, bool, bool, str]:
    """On Windows and macOS, the mapping at `address`. Raises OSError if it is not known.

    That is its start and end, whether it is writable and shared, and its file's name or "".
    """

def physical_memory() -> float:
    """The machine's memory in bytes."""

def thread_time(identifier: int, /) -> int | None:
    """A number that grows whenever a living thread runs, or None if the system cannot tell."""

def has_room(size: float, limit: float, /) -> bool:
    """Whether the system has `size` bytes free now, and this process would stay within `limit`."""

def index_rows(lengths: NDArray[np.int64], kind: int, /) -> torch.Tensor | None:
    """The sibling ``flattening.KINDS[kind]`` of a flat field. None if the core declines."""

def install_hook(ticket: int, size: int, impl: int, address: int, /) -> bool:
    """Make a new storage of `size` bytes copy itself before its first write.

    `impl` is its StorageImpl. False, with nothing changed, unless its data lies at `address`.
    """

def join_rows(
    rows: Sequence[Any],
    /,
    *,
    axis: int,
    dtype: object = None,
    empty: Callable[..., torch.Tensor] | None = None,
) -> tuple[torch.Tensor, NDArray[np.int64], int] | None:
    """Arrays and tensors of one dtype joined along `axis`, their lengths, and that axis from 0.

    None if the core declines. The keywords are as in `build`.
    """

def map_leaves(fn: Callable[[Any], Any], tree: Any, /) -> Any:
    """Described in `torchferry._tree`."""

def next_copied() -> int:
    """The ticket of a storage that the hook has copied, each once, or 0 if there is none."""

def own_mapping(address: int, size: int, /) -> object:
    """An object that unmaps this mapping when it is freed."""

def pad_rows(
    out: NDArray[Any], flat: NDArray[Any], lengths: NDArray[np.int64], pad: NDArray[Any], /
) -> bool:
    """Fill row i of `out` with the next ``lengths[i]`` entries of `flat`, and then with `pad`.

    A negative length counts as 0, and `pad` is 0-d.

    False if a value does not fit, or for dtypes that the core lacks. It does copy one of those if
    all arrays have it, it holds no objects, and its size is that of one of DTYPES.
    """

def permutation(count: int, seed: int, /) -> NDArray[np.int64]:
    """``range(count)`` in the order of a 64-bit `seed`, the same in every version and system."""

def plan(fields: tuple[tuple[Any, ...], ...], /) -> object:
    """What `take` runs. Each of `fields` is a `torchferry.data._table.chunks.Field`."""

def prepare_hook(layout: HookLayout, collector: Callable[[], None], /) -> None:
    """Once `can_hold`, make `install_hook` ready. `collector` is called soon after each copy."""

def referents(holders: tuple[object, ...], /) -> list[object]:
    """For each holder, the objects that it refers to, with a dict's keys, and then itself."""

def has_referents(holders: tuple[object, ...], expected: list[object], /) -> bool:
    """Whether `referents` would give the very objects in `expected`."""

def row_numbers(given: object, length: int, /) -> NDArray[np.int64] | None:
    """A copy of a list of ints or a vector of int64. None unless all are in ``range(length)``."""

def run_loop(
    steps: int,
    calls: tuple[tuple[Callable[..., object], tuple[object, ...]], ...],
    loads: tuple[tuple[np.ndarray[Any, Any], np.ndarray[Any, Any], int], ...],
    stores: tuple[tuple[np.ndarray[Any, Any], np.ndarray[Any, Any], int], ...],
    valid: np.ndarray[Any, Any] | None,
    stop: np.ndarray[Any, Any] | None,
    /,
) -> int | None:
    """Make `calls` once a step. Returns the steps taken, or None once `valid` is false.

    A load or a store is ``(cell, rows, first)``. Step i copies ``rows[(first + i) % len(rows)]``
    to the cell before the calls, or the cell to that row after them. A true `stop` ends the loop.
    """

def shift_rows(
    values: torch.Tensor, axis: int, lengths: NDArray[np.int64], steps: NDArray[np.int64], /
) -> torch.Tensor | None:
    """A copy of int64 `values`, in which each row has gained the sum of the `steps` before it.

    The rows have `lengths` along `axis`. None if the core declines.
    """

def take(
    plan: object, rows: NDArray[np.int64], empty: Callable[..., torch.Tensor] | None, /
) -> list[Any] | None:
    """For each field of `plan`, the batch of these rows and then its siblings.

    None if a value is missing or does not fit, rows do not fit their layout, or a mode is on.
    """

def take_lease(
    path: bytes,
    device: int,
    inode: int,
    address: int,
    size: int,
    memory_limit: float,
    owner: object,
    /,
) -> object:
    """Lease a file, and keep `owner` alive, until the result is freed. Raises OSError.

    When a process opens the file for writing, the private, writable mapping at `address` is first
    moved into ordinary memory, if `has_room` for it.
    """

def take_memory(storage: torch.UntypedStorage, /) -> object:
    """An object that keeps the memory of a shared storage, which then no longer counts as one."""

def to_numpy(x: Any, dtype: object, copy: object, /) -> Any:
    """`x` converted, or NotImplemented if the core declines. It has then consumed nothing."""

def to_torch(x: Any, dtype: object, copy: object, /) -> Any:
    """As `to_numpy`, in the other direction."""

def try_lock(word: NDArray[np.int64], /) -> bool:
    """Change ``word[0]`` from 0 to 1 atomically, and say whether it was 0. See `unlock`."""

def unlock(word: NDArray[np.int64], /) -> None:
    """Set ``word[0]`` to 0, after all earlier writes. Processes may share the word."""

def view_op_inputs(tensors: tuple[Any, ...], /) -> tuple[list[np.ndarray], bytes, bool] | None:
    """Read-only arrays of plain CPU tensors, a key of shapes and dtypes, and if any requires grad.

    None under a transform, a mode or forward AD, and for a tensor that needs more than a view.
    """

def view_storage(
    storage: torch.UntypedStorage,
    dtype: np.dtype[Any],
    shape: Sequence[int],
    strides: Sequence[int],
    offset: int,
    readonly: bool,
    /,
) -> NDArray[Any]:
    """An array that keeps a CPU storage alive, and the memory that it has now.

    `strides` and `offset` are in bytes, and must stay within the storage.
    """
