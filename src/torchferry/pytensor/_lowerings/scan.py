"""Scan: a Python loop around an inner program, which compiles by itself."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from torchferry.pytensor import _graphs, _tensors
from torchferry.pytensor._lowerings import validation
from torchferry.pytensor._lowerings.aliases import Host
from torchferry.pytensor._plan import plan
from torchferry.pytensor._registry import Context, Kernel, lowers
from torchferry.pytensor._types import Node, Var


class _Trace:
    """The history of one output: a ring of rows, which starts as the Op's buffer for it.

    Rows are tensors of their own, so that no step writes to memory that autograd has saved.
    """

    def __init__(self, rows: list[Any], reads: Sequence[int], writes: Sequence[int]) -> None:
        self.rows = rows
        self.reads = reads
        self.writes = writes
        # Rows that hold initial values.
        self.lead = -min([0, *reads])

    def read(self, step: int) -> list[torch.Tensor]:
        return [self.rows[(step + self.lead + tap) % len(self.rows)] for tap in self.reads]

    def write(self, step: int, results: Iterator[torch.Tensor]) -> None:
        for tap in self.writes:
            row = next(results)
            if not self.rows:
                continue
            position = (step + self.lead + tap) % len(self.rows)
            old = self.rows[position]
            if old is not None and old.shape != row.shape:
                row = validation.broadcast_to(row, old.shape)
            self.rows[position] = row

    def in_order(self, taken: int, allowed: int) -> list[torch.Tensor]:
        """The rows, oldest first, after `taken` of `allowed` steps."""
        filled = taken + self.lead
        if filled >= len(self.rows):
            oldest = filled % max(len(self.rows), 1)
            return self.rows[oldest:] + self.rows[:oldest]
        padding = [torch.zeros_like(self.rows[0])] * (len(self.rows) - filled)
        # A loop that stopped early gives a shorter history.
        return (self.rows[:filled] + padding)[: max(len(self.rows) - (allowed - taken), 0)]


@lowers("scan.Scan")
def _scan(node: Node, context: Context) -> Kernel:
    info = node.op.info
    body = plan(*_graphs.inner_graph(node.op), context)
    reads = [*info.mit_mot_in_slices, *info.mit_sot_in_slices, *info.sit_sot_in_slices]
    writes = [*info.mit_mot_out_slices, *[(0,)] * (info.n_mit_sot + info.n_sit_sot)]
    counts = info.n_seqs, len(reads), info.n_untraced_sit_sot, info.n_nit_sot, info.n_non_seqs
    mapped = node.outputs[len(reads) : len(reads) + info.n_nit_sot]

    def scan(n_steps: Host, *inputs: Any) -> list[Any]:
        rest = iter(inputs)
        sequences, buffers, carried, lengths, fixed = (
            list(itertools.islice(rest, count)) for count in counts
        )
        allowed = int(n_steps)
        _check_lengths(allowed, sequences)
        if allowed == 0:
            return [*buffers, *(_no_rows(variable, context) for variable in mapped), *carried]
        columns = [sequence[:allowed].unbind() for sequence in sequences]
        traces = [
            _Trace(list(b.unbind()), *taps) for b, *taps in zip(buffers, reads, writes, strict=True)
        ]
        traces += [_Trace([None] * int(length), (), (0,)) for length in lengths]
        for step in range(allowed):
            current = [column[step] for column in columns]
            past = [row for trace in traces for row in trace.read(step)]
            results = iter(body([*current, *past, *carried, *fixed]))
            for trace in traces:
                trace.write(step, results)
            carried = list(itertools.islice(results, len(carried)))
            if info.as_while and next(results):
                break
        histories = [
            trace.rows if i < info.n_mit_mot else trace.in_order(step + 1, allowed)
            for i, trace in enumerate(traces)
        ]
        return [*map(_stacked, histories, node.outputs, itertools.repeat(context)), *carried]

    first_length = 1 + sum(counts[:3])
    return Kernel(
        scan,
        host_inputs=[0, *range(first_length, first_length + info.n_nit_sot)],
        traceable=False,
    )


def _check_lengths(steps: int, sequences: Sequence[torch.Tensor]) -> None:
    if steps < 0:
        raise IndexError(f"Scan was asked to run for a negative number of steps, {steps}.")
    for i, sequence in enumerate(sequences):
        if len(sequence) < steps:
            raise ValueError(f"Sequence {i} has {len(sequence)} rows, but Scan needs {steps}.")


def _stacked(rows: list[torch.Tensor], variable: Var, context: Context) -> torch.Tensor:
    return torch.stack(rows) if rows else _no_rows(variable, context)


def _no_rows(variable: Var, context: Context) -> torch.Tensor:
    shape = (0,) * variable.type.ndim
    return torch.zeros(shape, dtype=_tensors.dtype_of(variable), device=context.device)
