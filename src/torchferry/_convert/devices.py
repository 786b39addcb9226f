"""Moving the tensors of a structure between the host and a device, together.

Each ``.cpu()`` or ``.to(device)`` waits for the device. Here the small tensors of one dtype
share one pinned buffer and one copy, all copies go on the current stream, and we wait once.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from torchferry import _memory, _tree
from torchferry._compat import modes
from torchferry._compat import tensors as compat_tensors
from torchferry._readers import tensor_memory
from torchferry._rules import dtypes, sharing, transforms

# Above this size a tensor's copy takes longer than its launch, and packing gains nothing.
PACKED_BYTES = 256 << 10
# Torch never gives pinned memory back, so this much of it is used at most between two waits.
STAGING_BYTES = 256 << 20
# Every device has kernels that join and split these.
_PACKED_DTYPES = frozenset(
    {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
    | {torch.float16, torch.bfloat16, torch.float32, torch.float64}
)

_Group = list[torch.Tensor]


class Transfer:
    """The tensors that a walk found on the wrong device.

    With `finish`, they are on their way to NumPy. It is called with each one as it has arrived,
    which is as an array or as a tensor.
    """

    def __init__(self, device: torch.device, finish: Callable[[Any], Any] | None = None) -> None:
        self.device = device
        self._finish = finish
        self._waiting: dict[int, torch.Tensor] = {}

    def add(self, tensor: torch.Tensor) -> torch.Tensor:
        """Note `tensor`, which holds its own place in the structure until `complete`."""
        tensor_memory.check_memory(tensor)
        self._waiting[id(tensor)] = tensor
        return tensor

    def complete(self, tree: Any) -> Any:
        """Move every tensor that was added, and give `tree` with the results in their places."""
        if not self._waiting:
            return tree
        finish = self._finish
        if finish is None:
            arrived = self._move()
            return _tree.map_leaves(lambda leaf: arrived.get(id(leaf), leaf), tree)
        with transforms.suspended():
            arrived = self._move()
        # Within the walk, so that a value that does not fit its dtype is refused with its path.
        return _tree.map_leaves(
            lambda leaf: finish(arrived[id(leaf)]) if id(leaf) in arrived else leaf, tree
        )

    def _move(self) -> dict[int, Any]:
        """The copy of each tensor, by the id of the tensor. No two share a storage."""
        arrived: dict[int, Any] = {}
        groups: dict[object, _Group] = defaultdict(list)
        staged: dict[torch.device, bool] = {}
        unseen = not modes.is_traced_or_transformed()
        for key, tensor in self._waiting.items():
            if not (unseen and _is_plain(tensor)):
                arrived[key] = tensor.to(self.device, copy=True)
                continue
            size, source = tensor.nbytes, tensor.device
            if source not in staged:
                staged[source] = len(self._waiting) > 1 and _has_staging(source, self.device)
            if not (staged[source] and 0 < size <= STAGING_BYTES):
                arrived[key] = _readable(tensor).to(self.device, copy=True)
            elif size <= PACKED_BYTES and tensor.dtype in _PACKED_DTYPES and tensor.is_contiguous():
                groups[source, tensor.dtype].append(tensor)
            else:  # alone, a tensor keeps its memory format
                groups[key].append(tensor)
        with transforms.suspended():  # a default device would take the place of the host
            for wave in _waves(list(groups.values())):
                for group, results in zip(wave, self._move_wave(wave), strict=True):
                    arrived.update(zip(map(id, group), results, strict=True))
        return arrived

    def _move_wave(self, wave: list[_Group]) -> list[list[Any]]:
        if self.device.type != "cpu":
            results = [_upload(group, self.device) for group in wave]
            torch.cuda.current_stream(self.device).synchronize()
            return results
        buffers = [_start_download(group) for group in wave]
        for source in {group[0].device for group in wave}:
            torch.cuda.current_stream(source).synchronize()
        # Results leave pinned memory, which is scarce and which a forked process does not get.
        unpack = _unpack_tensors if self._finish is None else _unpack_arrays
        return [unpack(buffer, group) for buffer, group in zip(buffers, wave, strict=True)]


def is_on(tensor: torch.Tensor, device: torch.device) -> bool:
    """Whether `tensor` is on `device`, which has its index if it needs one."""
    return tensor.is_cpu if device.type == "cpu" else tensor.device == device


def _is_plain(tensor: torch.Tensor) -> bool:
    """Whether a copy of its bytes is all there is to moving `tensor`."""
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.layout is torch.strided
        and not (tensor.requires_grad and torch.is_grad_enabled())
        and not (tensor.is_nested or tensor.is_quantized)
        and not (tensor.is_conj() or tensor.is_neg())
        and transforms.plain_values(tensor) is tensor
    )


def _waves(groups: list[_Group]) -> Iterator[list[_Group]]:
    """The groups, cut where they would need more than STAGING_BYTES between two waits."""
    wave: list[_Group] = []
    room = STAGING_BYTES
    for group in groups:
        wave.append([])
        for tensor in group:
            room -= tensor.nbytes
            if room < 0:
                yield [part for part in wave if part]
                wave, room = [[]], STAGING_BYTES - tensor.nbytes
            wave[-1].append(tensor)
    if wave:
        yield wave


def _pack(group: _Group) -> torch.Tensor:
    if len(group) == 1:
        return group[0]
    if not torch.is_autocast_enabled(group[0].device.type):
        return compat_tensors.flatten_and_join(group)
    with torch.autocast(group[0].device.type, enabled=False):  # it would refuse some dtypes
        return compat_tensors.flatten_and_join(group)


def _start_download(group: _Group) -> torch.Tensor:
    packed = _pack(group)
    return _pinned_like(packed).copy_(packed, non_blocking=True)


def _upload(group: _Group, device: torch.device) -> _Group:
    """Copies of host tensors of one dtype on `device`. They may not have arrived yet."""
    packed = _pack([_readable(tensor) for tensor in group])
    staging = packed if packed.is_pinned() else _pinned_like(packed).copy_(packed)
    moved = staging.to(device, non_blocking=True, copy=True)
    return [moved] if len(group) == 1 else _unpack_tensors(moved, group)


def _unpack_tensors(packed: torch.Tensor, group: _Group) -> _Group:
    # Views of `packed` would share a version counter, so that a write to one of them would
    # break autograd on the others, and a resize_ of one would run into the next.
    dtype, device = packed.dtype, packed.device
    if len(group) == 1:
        return [torch.empty_like(packed, pin_memory=False).copy_(packed)]
    results = [torch.empty(tensor.shape, dtype=dtype, device=device) for tensor in group]
    sizes = [tensor.numel() for tensor in group]
    torch.split_with_sizes_copy(packed, sizes, out=[result.view(-1) for result in results])
    return results


def _unpack_arrays(packed: torch.Tensor, group: _Group) -> list[Any]:
    """Arrays, which are quicker to make, or tensors where an array would keep a narrow dtype."""
    holder = dtypes.holder(packed.dtype)
    if len(group) == 1 or dtypes.computable(holder) != holder:
        return _unpack_tensors(packed, group)
    flat = dtypes.view_as_array(packed)
    results: list[np.ndarray] = []
    offset = 0
    for tensor in group:
        results.append(np.ndarray(tensor.shape, flat.dtype, flat, offset).copy())
        offset += tensor.nbytes
    return results


def _readable(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor`, or an alias that any kernel may read without setting off its copy on write."""
    shared = _memory.shared_view(tensor) if _memory.ACTIVE else None
    return tensor if shared is None else sharing.borrow(shared)


def _has_staging(source: torch.device, target: torch.device) -> bool:
    return (source.type, target.type) in (("cpu", "cuda"), ("cuda", "cpu"))


def _pinned_like(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_like(tensor, device="cpu", pin_memory=True)
