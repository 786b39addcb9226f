"""Which part of an epoch a process of ``torch.distributed`` takes."""

from typing import Any, NamedTuple

import torch.distributed as dist


class Share(NamedTuple):
    """This process is `rank` among so many `ranks`."""

    rank: int = 0
    ranks: int = 1


def check_shard(shard: Any) -> None:
    """Refuse a bad ``shard=``."""
    is_pair = isinstance(shard, tuple) and list(map(type, shard)) == [int, int]
    if not (shard is None or isinstance(shard, bool) or (is_pair and 0 <= shard[0] < shard[1])):
        raise ValueError(
            f"Batches: shard must be True, False, or a rank and the number of ranks, not {shard!r}."
        )


def is_distributed() -> bool:
    """Whether this process is one of several ranks."""
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def share_of(shard: bool | tuple[int, int] | None) -> Share:
    """What ``shard=`` means in this process, as things stand."""
    if isinstance(shard, tuple):
        return Share(*shard)
    if shard is False or not is_distributed():
        return Share()
    if shard is None:
        raise ValueError(
            f"Batches: torch.distributed has {dist.get_world_size()} ranks. Pass shard=True to "
            "split the rows among them, as Lightning and DistributedDataParallel need, or "
            "shard=False where another library does that, as Accelerate and its Trainer do."
        )
    return Share(dist.get_rank(), dist.get_world_size())


def common_seed(seed: int) -> int:
    """The `seed` of rank 0. Every rank must call this."""
    seeds = [seed]
    dist.broadcast_object_list(seeds, src=0)
    return seeds[0]
