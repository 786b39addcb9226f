"""flat=: fields joined end to end, and the fields that tell their samples apart."""

import itertools

import numpy as np
import pyarrow as pa
import pytest
import torch
from transformers import DataCollatorWithFlattening

from tests.building.strategies import assert_identical, collate_twin
from torchferry import Flat, Pad, collate, tensor, to_torch

NAMES = {"offsets": "offsets", "lengths": "n", "positions": "at", "owners": "of"}
FORMS = [lambda a: a, np.asfortranarray, torch.from_numpy, np.ma.array]


def as_lists(batch):
    return {name: value.tolist() for name, value in batch.items()}


def by_numpy(rows, axis):
    lengths = np.array([row.shape[axis] for row in rows], np.int64)
    made = {
        "x": np.concatenate(rows, axis),
        "offsets": np.append(0, lengths.cumsum()),
        "n": lengths,
        "at": np.concatenate([np.arange(n, dtype=np.int64) for n in lengths]),
        "of": np.repeat(np.arange(len(rows), dtype=np.int64), lengths),
    }
    return {name: torch.from_numpy(value) for name, value in made.items()}


@pytest.mark.parametrize("seed", range(40))
def test_random_rows_are_joined_as_by_numpy(seed):
    rng = np.random.default_rng(seed)
    shape = list(rng.integers(1, 4, rng.integers(1, 4)))
    axis, dtype = int(rng.integers(-len(shape), len(shape))), rng.choice(["u1", "i8", "f4", "?"])
    rows = []
    for length in [*rng.integers(0, 5, rng.integers(4)), 2]:
        shape[axis] = length
        rows.append(rng.integers(0, 9, shape).astype(dtype))
    expected, flat = by_numpy(rows, axis), {"x": Flat(axis=axis, **NAMES)}
    for function, form in itertools.product([collate, collate_twin], FORMS):
        assert_identical(function([{"x": form(row)} for row in rows], flat=flat), expected)
    lists = [{"x": row.tolist()} for row in rows]
    assert_identical(collate(lists, flat=flat, dtypes={"x": dtype}), expected)
    column = np.fromiter(rows, object)
    assert_identical(to_torch({"x": column}, flat=flat), expected)


def test_it_gives_what_hugging_faces_flattening_collator_gives():
    rng = np.random.default_rng(0)
    rows = [rng.integers(1, 99, n).tolist() for n in (4, 1, 7)]
    theirs = DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    expected = theirs([{"input_ids": row} for row in rows])

    flat = Flat(offsets="cu_seq_lens_q", positions="position_ids", owners="seq_idx")
    batch = collate(
        [{"input_ids": row, "labels": row} for row in rows],
        flat={"input_ids": flat, "labels": Flat()},
        dtypes={"cu_seq_lens_q": "int32", "seq_idx": "int32"},
    )
    batch["labels"][batch["position_ids"] == 0] = -100
    assert_identical(batch.pop("cu_seq_lens_q"), expected["cu_seq_lens_q"])
    for name, value in batch.items():
        assert_identical(value[None], expected[name])


@pytest.mark.parametrize("function", [collate, collate_twin])
@pytest.mark.parametrize("dtype", ["int64", "int32", "uint16"])
@pytest.mark.parametrize("axis", [0, 1])
def test_edges_are_shifted_by_the_nodes_before_them(function, dtype, axis):
    rng = np.random.default_rng(0)
    nodes, counts = [3, 1, 0, 4], [2, 0, 0, 5]
    edges = [
        rng.integers(max(n, 1), size=(e, 2)).astype(dtype)
        for n, e in zip(nodes, counts, strict=True)
    ]
    edges = [own.T if axis else own for own in edges]
    graphs = [{"edges": e, "x": np.ones((n, 2))} for n, e in zip(nodes, edges, strict=True)]
    before = [own.copy() for own in edges]
    batch = function(graphs, flat={"x": Flat(), "edges": Flat(axis=axis, shift_by="x")})
    expected = np.concatenate([e + s for e, s in zip(before, [0, 3, 4, 4], strict=True)], axis)
    assert_identical(batch["edges"], torch.from_numpy(expected))
    assert all(map(np.array_equal, edges, before))


def test_a_shift_never_writes_to_a_column():
    edges = np.zeros((2, 1), np.int64)
    flat = {"x": Flat(), "edges": Flat(shift_by="x")}
    assert to_torch({"x": np.ones((2, 3)), "edges": edges}, flat=flat)["edges"].tolist() == [0, 3]
    assert not edges.any()


ROWS = [[1, 2], None, [], [3]]


@pytest.mark.parametrize("column", [ROWS, pa.array(ROWS), np.fromiter(ROWS, object)])
def test_a_missing_row_is_empty(column):
    jagged = tensor(column, layout=torch.jagged, fill_value=0.5)
    assert_identical(jagged.values(), torch.tensor([1, 2, 3]))
    assert jagged.offsets().tolist() == [0, 2, 2, 2, 3]

    def build(**options):
        if column is ROWS:
            return collate([{"x": row} for row in ROWS], flat={"x": Flat(lengths="n")}, **options)
        return to_torch({"x": column}, flat={"x": Flat(lengths="n")}, **options)

    assert as_lists(build(fill_value=0)) == {"x": [1, 2, 3], "n": [2, 0, 0, 1]}
    with pytest.raises(ValueError, match="fill_value="):
        build()
    with pytest.raises(ValueError, match="fill_value="):
        tensor(column, layout=torch.jagged)


def test_a_missing_row_is_empty_among_rows_of_one_length_too():
    jagged = tensor(pa.array([[1, 2], None]), layout=torch.jagged, fill_value=0)
    assert jagged.offsets().tolist() == [0, 2, 2]


@pytest.mark.parametrize("rows", [[[], []], [None, None]])
def test_a_batch_of_empty_rows_still_serves_an_embedding_bag(rows):
    batch = collate([{"x": row} for row in rows], flat={"x": Flat(**NAMES)}, fill_value=0)
    bag = torch.nn.EmbeddingBag(3, 2, include_last_offset=True)
    assert bag(batch["x"], batch["offsets"]).tolist() == [[0, 0], [0, 0]]


def test_a_flat_for_all_fields_passes_over_single_values_and_gives_way_to_a_named_pad():
    samples = [{"a": [1, 2], "b": [3, 4], "y": 1, "s": "p"}, {"a": [5], "b": [6], "y": 0, "s": "q"}]
    batch = collate(samples, flat=Flat(lengths="n"), pad={"b": 0}, dtype="float32")
    assert batch.pop("s") == ["p", "q"] and batch["n"].dtype == torch.int64
    assert as_lists(batch) == {"a": [1, 2, 5], "b": [[3, 4], [6, 0]], "y": [1, 0], "n": [2, 1]}
    assert collate([np.ones(2), np.ones(1)], flat=Flat()).shape == (3,)


def test_gradients_reach_the_samples():
    rows = [torch.ones(2, n, requires_grad=True) for n in (1, 2)]
    (collate(rows, flat=Flat(axis=1)) * torch.arange(3)).sum().backward()
    assert [row.grad[0].tolist() for row in rows] == [[0], [1, 2]]


def test_one_graph_serves_every_layout_at_every_size():
    flat = {"x": Flat(**NAMES), "edges": Flat(axis=1, shift_by="x")}
    pad = {"image": Pad(0, axis=(-2, -1), side="left", multiple_of=4, mask="mask", lengths="hw")}

    def build(a, b):
        samples = [
            {"x": x, "edges": x.T.long(), "image": x[None], "p": x.sum(), "q": x.sum().int()}
            for x in (a, b)
        ]
        return collate(samples, flat=flat, pad=pad, stack={"s": ["p", "q"]}, dtypes={"n": "int32"})

    torch.compiler.reset()
    compiled = torch.compile(build, fullgraph=True, dynamic=True, backend="aot_eager")
    for m, n in [(3, 5), (6, 4)]:
        a, b = torch.ones(m, 2), torch.zeros(n, 2)
        assert_identical(compiled(a, b), build(a, b))


def test_what_a_graph_cannot_hold_runs_outside_it():
    def build(x):
        batch = to_torch({"x": x, "c": x[:, 0]}, flat={"x": Flat(lengths="n")})
        return batch | collate([{"k": x[0, 0]}, {"k": x[1, 0]}], categories={"k": [2, 0]})

    torch.compiler.reset()
    batch = torch.compile(build, backend="eager")(torch.arange(4).view(2, 2))
    assert as_lists(batch) == {"x": [0, 1, 2, 3], "c": [0, 2], "n": [2, 2], "k": [1, 0]}


SAMPLES = [
    {"x": np.ones((300, 2)), "i": np.uint8([0]), "y": 1, "s": ["a"], "m": np.ones((1, 2))},
    {"x": np.ones((1, 2)), "i": np.uint8([0]), "y": 0, "s": ["b"], "m": np.ones((1, 3))},
]


@pytest.mark.parametrize(
    ("flat", "kind", "message"),
    [
        ({"y": Flat()}, ValueError, r'batch\["y"\] has no dense rows for a Flat'),
        ({"s": Flat()}, TypeError, r'batch\["s"\]\[0\]\[0\] is a str'),
        ({"m": Flat()}, ValueError, r'batch\["m"\]\[1\] has shape \(1, 3\).*pad='),
        ({"x": Flat(axis=2)}, ValueError, "axis=2 does not fit"),
        ({"x": Flat(offsets="y")}, ValueError, "has a field 'y' already"),
        ({"x": Flat(lengths="n"), "i": Flat(lengths="n")}, ValueError, "both are to give 'n'"),
        ({"i": Flat(shift_by="y")}, ValueError, "no flat field 'y'"),
        ({"i": Flat(shift_by="x")}, OverflowError, "cannot hold its values once they are shifted"),
        ({"x": Flat(shift_by="i"), "i": Flat()}, TypeError, "shift_by= needs integers"),
        ({"z": Flat()}, ValueError, "has no field 'z'"),
        ({"x": True}, TypeError, "flat must be a Flat"),
    ],
)
def test_what_cannot_be_flat_is_refused(flat, kind, message):
    with pytest.raises(kind, match=message):
        collate(SAMPLES, flat={"x": Flat(), "m": Flat(axis=1)} | flat)


def test_a_field_has_one_layout():
    with pytest.raises(ValueError, match="both name 'x'"):
        collate(SAMPLES, flat={"x": Flat()}, pad={"x": 0})
    with pytest.raises(ValueError, match="offsets= and owners= both name 'a'"):
        Flat(offsets="a", owners="a")


def test_options_that_change_between_calls_are_followed():
    samples, flat, pad = [{"a": [1], "b": []}], {"a": Flat(lengths="n")}, {"b": Pad(0)}
    assert list(collate(samples, flat=flat, pad=pad)) == ["a", "b", "n"]
    flat["a"], pad["b"] = Flat(owners="w"), Pad(0.0)
    batch = collate(samples, flat=flat, pad=pad)
    assert list(batch) == ["a", "b", "w"] and batch["b"].dtype == torch.float64
    with pytest.raises(ValueError, match="has no field 'b'"):
        collate([{"a": [1]}], flat=flat, pad=pad)
