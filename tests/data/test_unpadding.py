"""concat, uncollate and to_arrow undo or carry over what collate laid out."""

import numpy as np
import pyarrow as pa
import pytest
import torch

from tests.building.strategies import assert_identical
from torchferry import Flat, Pad, collate, to_numpy, to_torch
from torchferry.data import concat, to_arrow, uncollate

LAYOUTS = [
    {"pad": {"x": Pad(0, lengths="n"), "edges": Pad(-1, axis=1, side="left", mask="m")}},
    {"pad": {"x": Pad(0, axis=(1, 0), side="left", mask="m"), "edges": Pad(axis=-1, lengths="n")}},
    {"flat": {"x": Flat(offsets="o", positions="p"), "edges": Flat(axis=1, shift_by="x")}},
    {"flat": {"x": Flat(owners="w"), "edges": Flat(axis=-1, lengths="n", shift_by="x")}},
    {"flat": {"edges": Flat(axis=1, offsets="o")}, "pad": {"x": Pad(0, multiple_of=4, mask="m")}},
]


def graphs(seed):
    rng = np.random.default_rng(seed)
    return [
        {
            "x": rng.integers(0, 2, (n, 3)).astype(np.float32),
            "edges": rng.integers(max(n, 1), size=(2, n and rng.integers(4))).astype(np.int32),
            "name": f"graph {index}",
        }
        for index, n in enumerate(rng.integers(seed % 2, 4, 5))
    ]


def plain(samples):
    return [{k: v if k == "name" else v.tolist() for k, v in s.items()} for s in samples]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("form", [to_torch, to_numpy])
def test_the_samples_come_back(layout, seed, form):
    samples = graphs(seed)
    batch = form(collate(samples, **layout))
    assert plain(uncollate(batch, **layout)) == plain(samples)
    assert to_arrow(batch, **layout).to_pylist() == plain(samples)
    parts = [form(collate(part, **layout)) for part in (samples[:2], samples[2:3], samples[3:])]
    assert_identical(to_torch(concat(parts, **layout)), to_torch(batch))
    assert len({to_arrow(part, **layout).schema for part in parts}) == 1


def test_outputs_of_a_model_share_the_mask_of_its_inputs():
    pad = Pad(0, mask="mask")
    batch = collate([{"ids": [7, 0]}, {"ids": [5]}], pad={"ids": pad})
    batch["logits"] = torch.ones(2, 2, 3, requires_grad=True)
    first, second = uncollate(batch, pad={"ids": pad, "logits": pad})
    assert first["ids"].tolist() == [7, 0] and second["logits"].shape == (1, 3)
    assert second["logits"].requires_grad
    kind = to_arrow(batch, pad=pad).schema.field("logits").type
    assert kind == pa.list_(pa.list_(pa.float32(), 3))


def test_concat_cuts_the_lengths_that_it_carries():
    batch = collate([{"x": [1, 2, 3]}, {"x": [4]}], pad=Pad(0, lengths="n"))
    whole = concat([batch], pad=Pad(0, lengths="n", length=2, truncate=True))
    assert (whole["x"].tolist(), whole["n"].tolist()) == ([[1, 2], [4, 0]], [2, 1])


X = torch.tensor([1, 2, 3])


@pytest.mark.parametrize("function", [uncollate, to_arrow])
@pytest.mark.parametrize(
    ("batch", "layout", "message"),
    [
        ({"x": X[None]}, {"pad": 0}, "lengths= or mask="),
        ({"x": X[None], "n": X[2:] + 1}, {"pad": Pad(lengths="n")}, "does not fit the field 'n'"),
        ({"x": X[None], "m": X[None, :2]}, {"pad": Pad(mask="m")}, "does not fit the field 'm'"),
        ({"x": X}, {"flat": {"x": Flat()}}, "offsets= or lengths="),
        ({"x": X, "o": X[:2] * 3 - 2}, {"flat": {"x": Flat(offsets="o")}}, "does not fit"),
        ({"x": X, "w": X * 0}, {"flat": {"x": Flat(owners="w")}}, "may have empty samples"),
        ({"x": X, "p": X - 1, "y": X}, {"flat": {"x": Flat(positions="p")}}, "empty samples"),
        ({"x": X}, {"flat": {"z": Flat()}}, "has no field 'z'"),
    ],
)
def test_lengths_are_never_guessed(function, batch, layout, message):
    with pytest.raises(ValueError, match=message):
        function(batch, **layout)


@pytest.mark.parametrize("function", [lambda x: concat([x, x]), uncollate, to_arrow])
@pytest.mark.parametrize("wrap", [lambda x: {"a": x, "b": x}, lambda x: [x, x], lambda x: (x, x)])
def test_a_structure_with_no_end_is_refused(function, wrap):
    shared = X
    for _ in range(40):
        shared = wrap(shared)
    with pytest.raises(ValueError, match="repeats its parts"):
        function({"x": shared})
    cycle = {"x": X}
    cycle["self"] = wrap(cycle)
    with pytest.raises(ValueError, match="contains itself"):
        function(cycle)


@pytest.mark.parametrize("function", [lambda x: concat([x, x]), uncollate, to_arrow])
def test_the_limit_on_nesting_holds(function):
    def nested(depth):
        return X if depth == 0 else {"a": nested(depth - 1)}

    assert len(function(nested(200))) > 0
    with pytest.raises(ValueError, match="nested deeper than 200"):
        function(nested(201))


def test_a_column_may_repeat_one_value():
    assert len(uncollate({"tags": [["a", "b"]] * 60_000, "y": np.zeros(60_000)})) == 60_000
