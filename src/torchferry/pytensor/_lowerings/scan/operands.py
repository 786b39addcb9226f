"""The inputs of a Scan by their role, and the rules that both of its loops follow."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from pytensor.scan.op import ScanInfo

from torchferry.pytensor._core.types import Value


class Taps(NamedTuple):
    """The rows of an output's history that a step reads and writes, counted from its own."""

    reads: Sequence[int]
    writes: Sequence[int]
    # A gradient's history is given whole and updated in place. Any other grows by a row a step.
    in_place: bool = False

    @property
    def lead(self) -> int:
        """How many initial values come before the row of the first step."""
        return -min([0, *self.reads])


def taps_of(info: ScanInfo) -> list[Taps]:
    """The taps of each output that has a history, in the order of the outputs."""
    pairs = zip(info.mit_mot_in_slices, info.mit_mot_out_slices, strict=True)
    growing = [*info.mit_sot_in_slices, *info.sit_sot_in_slices, *[()] * info.n_nit_sot]
    return [Taps(*pair, in_place=True) for pair in pairs] + [Taps(reads, (0,)) for reads in growing]


class Operands(NamedTuple):
    """The inputs of one call of a Scan."""

    steps: int
    sequences: list[torch.Tensor]
    # The initial history of each output that steps read.
    buffers: list[torch.Tensor]
    # State that has no history, such as a random generator.
    carried: list[Value]
    # How many rows each history keeps, whether it has a buffer or not.
    capacities: list[int]
    fixed: list[Value]

    @classmethod
    def split(cls, info: ScanInfo, inputs: Sequence[Value]) -> Self:
        steps, rest = int(inputs[0]), iter(inputs[1:])
        recurrent = info.n_mit_mot + info.n_mit_sot + info.n_sit_sot
        counts = info.n_seqs, recurrent, info.n_untraced_sit_sot, info.n_nit_sot, info.n_non_seqs
        sequences, buffers, carried, lengths, fixed = (
            list(itertools.islice(rest, count)) for count in counts
        )
        if steps < 0:
            raise IndexError(f"Scan was asked to run for a negative number of steps, {steps}.")
        for i, sequence in enumerate(sequences):
            if sequence.shape[0] < steps:
                raise ValueError(f"Sequence {i} has {len(sequence)} rows, but Scan needs {steps}.")
        capacities = [buffer.shape[0] for buffer in buffers] + [int(n) for n in lengths]
        return cls(steps, sequences, buffers, carried, capacities, fixed)

    def final_length(self, capacity: int, taps: Taps, taken: int) -> int:
        """The length of a history after `taken` steps. Rows that no step reached are zero."""
        if taps.in_place or taken + taps.lead >= capacity:
            return capacity
        # A loop that stopped early gives a shorter history.
        return max(capacity - (self.steps - taken), 0)
