"""Pad's axes, truncation and masks, and what is padded besides rows of numbers."""

import itertools

import numpy as np
import pyarrow as pa
import pytest
import torch

from tests.building.strategies import assert_identical, collate_twin
from torchferry import Flat, Pad, collate, tensor, to_torch
from torchferry.data import concat

BUILDERS = {
    "arrays": lambda rows, pad: collate([{"x": row} for row in rows], pad=pad),
    "tensors": lambda rows, pad: collate([{"x": torch.tensor(row)} for row in rows], pad=pad),
    "lists": lambda rows, pad: collate([{"x": row.tolist()} for row in rows], pad=pad),
    "python": lambda rows, pad: collate_twin([{"x": row} for row in rows], pad=pad),
    "objects": lambda rows, pad: to_torch({"x": np.fromiter(rows, object)}, pad=pad),
    "arrow": lambda rows, pad: to_torch({"x": pa.array([row.tolist() for row in rows])}, pad=pad),
    "concat": lambda rows, pad: concat([{"x": torch.tensor(row[None])} for row in rows], pad=pad),
}


def as_lists(batch):
    return {k: v.tolist() if isinstance(v, torch.Tensor) else v for k, v in batch.items()}


def by_numpy(rows, pad):
    axes = [axis % rows[0].ndim for axis in np.atleast_1d(pad.axis)]
    shape = np.max([row.shape for row in rows], 0)
    step = pad.multiple_of or 1
    shape[axes] = -(-shape[axes] // step) * step if pad.length is None else pad.length
    rows = [row[tuple(map(slice, shape))] for row in rows]

    def padded(row, value):
        gaps = enumerate(shape - row.shape)
        widths = [(n, 0) if pad.side == "left" and a in axes else (0, n) for a, n in gaps]
        return np.pad(row, widths, constant_values=value)

    others = tuple(axis for axis in range(len(shape)) if axis not in axes)
    lengths = np.array([[row.shape[axis] for axis in axes] for row in rows], np.int64)
    made = {
        "x": np.stack([padded(row, pad.value) for row in rows]),
        "mask": np.stack([padded(np.ones(row.shape, bool), False).any(others) for row in rows]),
        "n": lengths if isinstance(pad.axis, tuple) else lengths[:, 0],
    }
    return {name: torch.from_numpy(value) for name, value in made.items()}


@pytest.mark.parametrize("seed", range(60))
def test_random_samples_are_padded_as_by_numpy(seed):
    rng = np.random.default_rng(seed)
    ndim = rng.integers(1, 4)
    rows = [rng.integers(1, 9, rng.integers(1, 5, ndim)) for _ in range(rng.integers(1, 4))]
    axes = (rng.permutation(ndim)[: rng.integers(1, ndim + 1)] - ndim * rng.integers(2)).tolist()
    axis = tuple(axes) if len(axes) > 1 or seed % 2 else axes[0]
    lengths = tuple(rng.integers(1, 6, len(axes)).tolist())
    width = [{}, {"multiple_of": 3}, {"length": 2, "truncate": True}, {"length": 6}][seed % 4]
    if seed % 5 == 0 and isinstance(axis, tuple):
        width = {"length": lengths, "truncate": True}
    pad = Pad(-1, axis=axis, side=rng.choice(["left", "right"]), mask="mask", lengths="n", **width)
    expected = by_numpy(rows, pad)
    for build in BUILDERS.values():
        assert_identical(build(rows, {"x": pad}), expected)
    # A mask that the samples have comes out as the one that Pad makes.
    masks = [np.ones([row.shape[a] for a in sorted(axes)], bool) for row in rows]
    samples = [{"x": row, "mask": mask} for row, mask in zip(rows, masks, strict=True)]
    assert_identical(collate(samples, pad={"x": pad}), expected)


OPTIONS = [{"lengths": "n"}, {"mask": "m"}, {"multiple_of": 32}, {"length": 9}, {"side": "left"}]


@pytest.mark.parametrize(("name", "option"), list(itertools.product(BUILDERS, OPTIONS)))
def test_samples_that_differ_in_another_axis_need_an_axis(name, option):
    clips = [np.ones((1, 5), np.int64), np.ones((1, 2), np.int64)]
    with pytest.raises(ValueError, match=r'\["x"\] has samples that differ.*axis='):
        BUILDERS[name](clips, {"x": Pad(0, **option)})
    assert BUILDERS[name](clips, {"x": Pad(0)})["x"].shape == (2, 1, 5)
    assert BUILDERS[name](clips, {"x": Pad(0, axis=0, **option)})["x"].shape[2] == 5


def test_an_empty_sample_differs_in_no_axis():
    samples = [{"x": np.ones((2, 4))}, {"x": []}, {"x": np.ones((0, 0))}, {"x": None}]
    for function in (collate, collate_twin):
        assert function(samples, pad=Pad(0, lengths="n"), fill_value=0)["n"].tolist() == [
            2,
            0,
            0,
            0,
        ]


def test_a_sample_with_rows_of_several_lengths_has_no_one_length():
    with pytest.raises(ValueError, match=r"\[0\] has rows of 1 to 2 elements along its axis 1"):
        collate([{"x": [[1, 2], [3]]}], pad=Pad(0, axis=(0, 1), mask="mask"))


@pytest.mark.parametrize("name", BUILDERS)
@pytest.mark.parametrize("axis", [None, -1])
@pytest.mark.parametrize("width", [{"length": 10**12}, {"multiple_of": 10**30}])
def test_a_width_that_cannot_be_allocated_is_refused_at_once(name, axis, width):
    with pytest.raises(MemoryError, match="too large to allocate"):
        BUILDERS[name]([np.arange(2), np.arange(1)], Pad(0, axis=axis, mask="mask", **width))


def test_one_long_row_costs_no_memory_when_it_is_cut():
    lengths = np.append(np.ones(10**5, np.int64), 10**6)
    column = pa.LargeListArray.from_arrays(np.append(0, lengths.cumsum()), np.ones(lengths.sum()))
    pad = Pad(0, length=2, truncate=True)
    assert to_torch(column, pad=pad)[-2:].tolist() == [[1, 0], [1, 1]]
    assert tensor(column, pad=pad)[-2:].tolist() == [[1, 0], [1, 1]]
    assert collate([[1]] * 10**5 + [[1] * 10**6], pad=pad)[-2:].tolist() == [[1, 0], [1, 1]]


def test_a_mask_that_the_samples_have_keeps_its_values_and_must_fit():
    samples = [{"x": [7, 8, 9], "mask": [1, 0, 1]}, {"x": [5], "mask": [1]}]
    for pad in (Pad(3, side="left", mask="mask"), {"x": Pad(3, side="left", mask="mask")}):
        batch = collate(samples, pad=pad)
        assert as_lists(batch) == {"x": [[7, 8, 9], [3, 3, 5]], "mask": [[1, 0, 1], [0, 0, 1]]}
    with pytest.raises(ValueError, match="'mask' already, which is no mask of shape"):
        collate([{"x": [7, 8], "mask": [1]}], pad={"x": Pad(0, mask="mask")})


def test_dtypes_reaches_a_new_mask():
    batch = collate([{"x": [7]}, {"x": []}], pad=Pad(0, mask="m"), dtypes={"m": "int64"})
    assert_identical(batch["m"], torch.tensor([[1], [0]]))


@pytest.mark.parametrize("rows", [[[None, [1, 2, 3]], [None]], [[None, [1, 2]], [[3], None], []]])
def test_a_null_list_inside_a_row_is_missing_whatever_its_neighbours(rows):
    width = max(len(inner or []) for row in rows for inner in row)
    expected = np.zeros((len(rows), 2, width), np.int64)
    for i, row in enumerate(rows):
        for j, inner in enumerate(row):
            expected[i, j, : len(inner or [0] * width)] = inner or -1
    for column in (rows, pa.array(rows), np.fromiter(rows, object)):
        assert tensor(column, pad=0, fill_value=-1).tolist() == expected.tolist()
    assert collate(rows, pad=0, fill_value=-1).tolist() == expected.tolist()
    unpadded = to_torch({"x": pa.array(rows)}, fill_value=-1)["x"]
    assert [[x.tolist() for x in row] for row in unpadded] == [
        [x or [] for x in row] for row in rows
    ]


def test_none_among_the_numbers_of_a_row_is_filled():
    assert collate([[1, None], [None, 2]], pad=0, fill_value=9).tolist() == [[1, 9], [9, 2]]


EVENTS = [[{"id": 1, "at": {"t": 0.5}}, {"id": 2, "at": {"t": 1.5}}], [], [None], None]


@pytest.mark.parametrize(
    "build",
    [
        lambda **options: collate([{"e": row} for row in EVENTS], **options),
        lambda **options: to_torch(pa.table({"e": EVENTS}), **options),
    ],
)
def test_a_list_of_structs_is_laid_out_field_by_field(build):
    batch = build(pad=0, fill_value=-1)["e"]
    assert batch["id"].tolist() == [[1, 2], [0, 0], [-1, 0], [-1, -1]]
    assert batch["at"]["t"].tolist() == [[0.5, 1.5], [0, 0], [-1, 0], [-1, -1]]
    batch = build(flat={"e": Flat(lengths="n")}, fill_value=-1)["e"]
    assert (batch["id"].tolist(), batch["n"].tolist()) == ([1, 2, -1], [2, 0, 1, 0])


def test_text_in_a_list_of_structs_stays_in_its_rows():
    rows = [[{"word": "a", "n": 1}], [{"word": "b", "n": 2}]]
    batch = collate([{"e": row} for row in rows], pad=0)["e"]
    assert as_lists(batch) == {"word": [["a"], ["b"]], "n": [[1], [2]]}


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"truncate": True}, ValueError, "needs a length="),
        ({"axis": ()}, ValueError, "axis is empty"),
        ({"axis": [0, 1]}, TypeError, "axis must be an int"),
        ({"length": (1, 2)}, ValueError, "as many entries"),
        ({"axis": 1}, ValueError, "axis=1 does not fit"),
        ({"axis": (0, -1)}, ValueError, "each once"),
        ({"length": 1}, ValueError, "truncate=True"),
    ],
)
def test_a_bad_pad_is_refused(options, kind, message):
    with pytest.raises(kind, match=message):
        collate([[1, 2], [3]], pad=Pad(0, **options))


def test_dicts_that_a_list_of_structs_shares_are_collated_once():
    shared = {"n": 1}
    for _ in range(40):
        shared = {"a": shared, "b": shared}
    made = collate([{"e": [shared]}, {"e": []}], pad=0)["e"]
    for _ in range(40):
        made = made["b"]
    assert made["n"].tolist() == [[1], [0]]


@pytest.mark.parametrize("axis", [None, -1])
def test_empty_lists_that_share_their_items_are_measured_at_once(axis):
    shared = []
    for _ in range(40):
        shared = [shared, shared]
    assert collate([{"x": shared}], pad=Pad(axis=axis, lengths="n"))["n"] == (0 if axis else 2)
