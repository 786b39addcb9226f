"""Interleaved timing of torchferry and its peers."""

import gc
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch


class Peer(NamedTuple):
    """Another way to do the work, and how many times as fast as it we aim to be."""

    run: Callable[[], Any]
    target: float | None = None


class Row(NamedTuple):
    """One comparison. Times are seconds per call."""

    work: str
    peer: str
    ours: float
    theirs: float
    target: float | None


ROWS: list[Row] = []


def assert_same(ours: Any, theirs: Any) -> None:
    """Check that two results hold equal values, whichever library holds them."""
    if isinstance(ours, Mapping):
        assert list(ours) == list(theirs)
        for key in ours:
            assert_same(ours[key], theirs[key])
    elif isinstance(ours, (list, tuple)):
        for a, b in zip(ours, theirs, strict=True):
            assert_same(a, b)
    else:
        np.testing.assert_array_equal(_as_array(ours), _as_array(theirs), strict=True)


def _as_array(x: Any) -> np.ndarray:
    return x.numpy(force=True) if isinstance(x, torch.Tensor) else np.asarray(x)


def median_times(
    runs: Mapping[str, Callable[[], Any]], rounds: int = 15, slice_seconds: float = 0.02
) -> dict[str, float]:
    """Seconds per call of each run. They take turns, so that drift hits all alike."""
    calls = {}
    for name, run in runs.items():
        calls[name] = 1
        while _time(run, calls[name]) < slice_seconds / 2:
            calls[name] *= 2
    samples: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            samples[name].append(_time(run, calls[name]) / calls[name])
    return {name: statistics.median(times) for name, times in samples.items()}


def _time(run: Callable[[], Any], calls: int) -> float:
    gc.disable()
    try:
        start = time.perf_counter()
        for _ in range(calls):
            run()
        return time.perf_counter() - start
    finally:
        gc.enable()


def private_megabytes() -> float:
    """Memory of this process that no file or shared segment, such as Ray's store, backs."""
    status = Path("/proc/self/status").read_text()
    return int(status.partition("RssAnon:")[2].split()[0]) / 1024


def compare(
    work: str,
    ours: Callable[[], Any],
    peers: Mapping[str, Peer],
    *,
    check: Callable[[Any, Any], None] = assert_same,
    rounds: int = 15,
) -> dict[str, float]:
    """Check that every peer gives our result, time them all, and print the ratios."""
    for peer in peers.values():
        check(ours(), peer.run())
    times = median_times({"torchferry": ours, **{k: p.run for k, p in peers.items()}}, rounds)
    for name, peer in peers.items():
        report(Row(work, name, times["torchferry"], times[name], peer.target))
    return times


def report(row: Row) -> None:
    """Print one comparison and keep it for the summary."""
    ROWS.append(row)
    ratio = row.theirs / row.ours
    verdict = ""
    if row.target is not None:
        verdict = f"target {row.target:.3g}x " + ("met" if ratio >= row.target else "MISSED")
    print(
        f"{row.work:<40} {format_time(row.ours):>9}  {row.peer:<28} "
        f"{format_time(row.theirs):>9} {ratio:8.2f}x  {verdict}",
        flush=True,
    )


def format_time(seconds: float) -> str:
    for unit, scale in (("s", 1.0), ("ms", 1e-3), ("us", 1e-6)):
        if seconds >= scale:
            return f"{seconds / scale:.3g} {unit}"
    return f"{seconds / 1e-9:.3g} ns"
