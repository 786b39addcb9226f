"""Moving the tensors of a structure between the host and a device, together.

Each ``.cpu()`` or ``.to(device)`` waits for the device. Here the small tensors of one dtype
share one pinned buffer and one copy, all copies go on the current stream, and we wait once.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from torchferry import _dtypes, _tree
from torchferry._convert import layout, readonly, transforms

# Above this size a tensor's copy takes longer than its launch, and packing gains nothing.
_PACKED_BYTES = 256 << 10
# Torch never gives pinned memory back, so this much of it is used at most between two waits.
_STAGING_BYTES = 256 << 20
# Every device has kernels that join and split these.
_PACKED_DTYPES = frozenset(
    getattr(torch, name)
    for name in [
        "bool",
        "uint8",
        "int8",
        "int16",
        "int32",
        "int64",
        "float16",
        "bfloat16",
        "float32",
        "float64",
    ]
)

_Finish = Callable[[torch.Tensor], Any]
# Called after the wait. It gives the results of the copies that were started.
_Collect = Callable[[], Sequence[torch.Tensor]]


class Transfer:
    """The tensors that a walk found on the wrong device."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._waiting: dict[int, tuple[torch.Tensor, _Finish | None]] = {}

    def add(self, tensor: torch.Tensor, finish: _Finish | None = None) -> torch.Tensor:
        """Note `tensor`, which holds its own place until ``finish(moved)`` replaces it."""
        self._waiting[id(tensor)] = tensor, finish
        return tensor

    def complete(self, tree: Any) -> Any:
        """Move every tensor that was added, and give `tree` with the results in their places."""
        if not self._waiting:
            return tree
        tensors = [tensor for tensor, _ in self._waiting.values()]
        arrived = dict(zip(self._waiting, move(tensors, self.device), strict=True))

        def replace(leaf: Any) -> Any:
            if id(leaf) not in arrived:
                return leaf
            finish = self._waiting[id(leaf)][1]
            return arrived[id(leaf)] if finish is None else finish(arrived[id(leaf)])

        return _tree.map_leaves(replace, tree)


def is_on(tensor: torch.Tensor, device: torch.device) -> bool:
    """Whether `tensor` is where ``tensor.to(device)`` would put it."""
    if device.type == "cpu" or tensor.device.type != device.type:
        return tensor.device.type == device.type
    if device.index is None and device.type != "meta":
        return bool(tensor.device.index == torch.empty(0, device=device).device.index)
    return device.type == "meta" or tensor.device.index == device.index


def move(tensors: Sequence[torch.Tensor], device: torch.device) -> list[torch.Tensor]:
    """Copies of `tensors` on `device`. They have all arrived, and none shares a storage."""
    results: dict[int, torch.Tensor] = {}
    staged: list[int] = []
    can_stage = len(tensors) > 1 and not transforms.is_active()
    for position, tensor in enumerate(tensors):
        if can_stage and _has_staging(tensor.device, device) and _is_plain(tensor):
            staged.append(position)
        else:
            results[position] = tensor.to(device, copy=True)
    for wave in _waves(tensors, staged):
        moved = _move_wave([tensors[position] for position in wave], device)
        results.update(zip(wave, moved, strict=True))
    return [results[position] for position in range(len(tensors))]


def _has_staging(source: torch.device, target: torch.device) -> bool:
    return {source.type, target.type} == {"cpu", "cuda"}


def _is_plain(tensor: torch.Tensor) -> bool:
    return (
        type(tensor) is torch.Tensor
        and tensor.layout == torch.strided
        and tensor.dtype in _dtypes.TO_NUMPY
        and not (tensor.requires_grad or tensor.is_nested or tensor.is_conj() or tensor.is_neg())
        and 0 < tensor.nbytes <= _STAGING_BYTES
        and transforms.plain_values(tensor) is tensor
    )


def _waves(tensors: Sequence[torch.Tensor], positions: list[int]) -> Iterator[list[int]]:
    wave: list[int] = []
    size = 0
    for position in positions:
        if size + tensors[position].nbytes > _STAGING_BYTES:
            yield wave
            wave, size = [], 0
        wave.append(position)
        size += tensors[position].nbytes
    if wave:
        yield wave


def _move_wave(tensors: list[torch.Tensor], device: torch.device) -> list[torch.Tensor]:
    groups: dict[object, list[int]] = defaultdict(list)
    for position, tensor in enumerate(tensors):
        packs = tensor.nbytes <= _PACKED_BYTES and tensor.dtype in _PACKED_DTYPES
        packs = packs and tensor.is_contiguous()  # any other keeps its memory format
        groups[(tensor.device, tensor.dtype) if packs else position].append(position)
    start = _start_download if device.type == "cpu" else _start_upload
    started = [start([tensors[p] for p in group], device) for group in groups.values()]
    for busy in {tensor.device for tensor in tensors} | {device}:
        _wait_for(busy)
    results: dict[int, torch.Tensor] = {}
    for group, collect in zip(groups.values(), started, strict=True):
        results.update(zip(group, collect(), strict=True))
    return [results[position] for position in range(len(tensors))]


def _start_download(group: list[torch.Tensor], device: torch.device) -> _Collect:
    packed = group[0] if len(group) == 1 else torch.cat([tensor.view(-1) for tensor in group])
    staging = _pinned_like(packed).copy_(packed, non_blocking=True)

    def collect() -> list[torch.Tensor]:
        # Results leave pinned memory, which is scarce and which a forked process does not get.
        if len(group) == 1:
            return [torch.empty_like(staging, pin_memory=False).copy_(staging)]
        return _unpack(staging, group)

    return collect


def _start_upload(group: list[torch.Tensor], device: torch.device) -> _Collect:
    group = [_readable(tensor) for tensor in group]
    if len(group) == 1:
        staging = group[0] if group[0].is_pinned() else _pinned_like(group[0]).copy_(group[0])
        results = [staging.to(device, non_blocking=True, copy=True)]
    else:
        count = sum(tensor.numel() for tensor in group)
        staging = _pinned_like(group[0].new_empty(count, device="meta"))
        torch.cat([tensor.view(-1) for tensor in group], out=staging)
        results = _unpack(staging.to(device, non_blocking=True), group)
    return lambda: results


def _unpack(packed: torch.Tensor, group: list[torch.Tensor]) -> list[torch.Tensor]:
    # Views of `packed` would share a version counter, so that a write to one of them would
    # break autograd on the others, and any one would keep all the memory alive.
    results = [packed.new_empty(tensor.shape) for tensor in group]
    sizes = [tensor.numel() for tensor in group]
    torch.split_with_sizes_copy(packed, sizes, out=[result.view(-1) for result in results])
    return results


def _readable(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor`, or an alias that any kernel may read without setting off its copy on write."""
    shared = readonly.shared_view(tensor)
    return tensor if shared is None else layout.borrow(shared)


def _pinned_like(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_like(tensor, device="cpu", pin_memory=True)


def _wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
