"""concat and uncollate, as the inverses of cutting samples into batches and of collate."""

import collections
import dataclasses

import numpy as np
import pandas as pd
import pytest
import torch

from torchferry import Pad, collate
from torchferry.data import concat, uncollate

Pair = collections.namedtuple("Pair", "a b")
Record = dataclasses.make_dataclass("Record", ["x", "unset"])

KINDS = {
    "tensor": (lambda i: torch.full((2,), i), {}),
    "tuple": (lambda i: (np.full(2, i), i), {}),
    "tuple with text": (lambda i: (str(i), i), {}),
    "text": (str, {}),
    "named tuple": (lambda i: Pair(i, {"c": i / 2}), {}),
    "dataclass": (lambda i: Record(i, None), {}),
    "ragged": (lambda i: {"ids": [i] * i, "name": str(i), "y": i}, {"pad": {"ids": -1}}),
    "image sizes": (lambda i: {"x": np.ones((i + 1, 5 - i))}, {"pad": 0}),
    "left": (
        lambda i: {"ids": [7] * (i + 1)},
        {"pad": {"ids": Pad(9, side="left", multiple_of=2, mask="mask", lengths="n")}},
    ),
    "kept": (lambda i: {"boxes": torch.ones(2, 4) * i, "y": i}, {"keep": ["boxes"]}),
    "field of fields": (lambda i: {"size": (i, 1, 2, 3, 4, 5), "y": i}, {}),
}


def plain(value):
    if isinstance(value, (torch.Tensor, np.ndarray)):
        return type(value), value.dtype, value.tolist()
    if isinstance(value, (list, tuple)):
        return type(value), [plain(item) for item in value]
    if isinstance(value, (dict, Record)):
        items = value if isinstance(value, dict) else vars(value)
        return type(value), {key: plain(item) for key, item in items.items()}
    return value


@pytest.mark.parametrize("kind", KINDS)
def test_joined_batches_are_the_batch_of_all_samples(kind):
    make, options = KINDS[kind]
    samples = [make(i) for i in range(5)]
    batches = (collate(samples[start : start + 2], **options) for start in (0, 2, 4))
    assert plain(concat(batches, **options)) == plain(collate(samples, **options))


@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize("kind", KINDS)
def test_collate_undoes_uncollate(kind, size):
    make, options = KINDS[kind]
    batch, keep = collate([make(i) for i in range(size)], **options), options.get("keep", ())
    samples = uncollate(batch, keep=keep)
    assert len(samples) == size
    assert plain(collate(samples, keep=keep)) == plain(batch)


def test_lists_have_an_item_for_each_sample():
    batch = {"boxes": [torch.ones(2, 4), torch.ones(3, 4)], "words": [["a", "b"], ["c", "d"]]}
    assert [(len(s["boxes"]), s["words"]) for s in uncollate(batch)] == [
        (2, ["a", "b"]),
        (3, ["c", "d"]),
    ]
    assert concat([batch, batch])["words"] == 2 * batch["words"]


def test_a_square_list_is_never_guessed_at():
    square = {"x": [torch.tensor([1, 2]), torch.tensor([3, 4])]}
    for call in (uncollate, lambda batch: concat([batch])):
        with pytest.raises(ValueError, match=r'batch\["x"\] could be 2 samples or 2 fields.*keep='):
            call(square)
    assert uncollate(square, keep="x")[0]["x"].tolist() == [1, 2]
    assert uncollate({"x": tuple(square["x"])})[0]["x"] == (1, 3)


def test_arrays_stay_arrays_and_share_nothing():
    first = {"x": np.ones((1, 1), ">i2"), "s": np.array(["a"])}
    whole = concat([first, {"x": np.full((1, 2), 0.5), "s": np.array(["bc"])}], pad=0)
    assert plain(whole) == plain({"x": np.array([[1, 0], [0.5, 0.5]]), "s": np.array(["a", "bc"])})
    array = np.ones(3)
    assert not np.shares_memory(concat([array]), array)


def test_tables_are_batches():
    frame = pd.DataFrame({"n": [1, 2], "s": ["a", "b"]})
    assert uncollate(frame) == frame.to_dict("records")
    assert concat([frame, frame])["n"].tolist() == [1, 2, 1, 2]


def test_units_must_agree_and_row_labels_need_not():
    units = pytest.importorskip("astropy.units")
    with pytest.raises(
        ValueError, match="has the unit m, but the items before it have the unit km"
    ):
        concat([[1, 2] * units.km, [3] * units.m])
    assert concat([pd.Series({"a": 1, "b": 2}), pd.Series({"b": 3, "a": 4})]).tolist() == [
        1,
        2,
        3,
        4,
    ]


def test_a_pad_adds_the_mask_that_the_batches_lack():
    batches = [{"x": torch.ones(1, 1)}, {"x": torch.ones(1, 2)}]
    whole = concat(batches, pad={"x": Pad(mask="mask", length=3)})
    assert whole["mask"].tolist() == whole["x"].bool().tolist() == [[1, 0, 0], [1, 1, 0]]


def test_jagged_tensors():
    rows = [torch.ones(1), torch.ones(3), torch.ones(2)]
    parts = [torch.nested.nested_tensor(r, layout=torch.jagged) for r in (rows[:2], rows[2:])]
    torch.testing.assert_close(uncollate(concat(parts)), rows)
    assert concat(parts, pad=0).sum(1).tolist() == [1, 3, 2]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_gradients_and_devices_are_kept(device):
    x = torch.ones(2, 2, device=device, requires_grad=True)
    whole = concat([x, 3 * x[:, :1]], pad=Pad(side="left"))
    sum(uncollate(whole)).sum().backward()
    assert (whole.device, x.grad.tolist()) == (x.device, [[4, 1], [4, 1]])


ONES = torch.ones(2, 2)


@pytest.mark.parametrize(
    ("batches", "pad", "kind", "message"),
    [
        ([], None, ValueError, "is empty"),
        ({"x": ONES}, None, TypeError, "must be a list"),
        ([{"x": ONES}, {"x": ONES[:, :1]}], None, ValueError, r'\["x"\]\[1\] has shape.*pad='),
        ([ONES, ONES[0]], 0, ValueError, "Reshape"),
        ([ONES.byte(), ONES[:, :1].byte()], -1, ValueError, "uint8 cannot hold pad=-1"),
        ([{"x": ONES}, {"y": ONES}], None, ValueError, "lacks the field"),
        ([{"x": ONES}], {"y": 0}, ValueError, "no field 'y'"),
        ([{"x": ONES, "loss": ONES.sum()}], None, TypeError, r'\["loss"\].*no first dimension'),
        ([{"x": ONES, "y": ONES[:1]}], None, ValueError, r'\["y"\] has 1 rows'),
        ([{"x": ONES, "y": None}, {"x": ONES, "y": ONES}], None, ValueError, "None in some"),
        ([ONES, ONES.to("meta")], None, ValueError, "one device"),
        ([np.array([2**53 + 1]), np.ones(1)], None, ValueError, "would round"),
        ([np.ones(1), np.array(["a"])], None, TypeError, "one type"),
    ],
)
def test_batches_that_do_not_fit_are_refused(batches, pad, kind, message):
    with pytest.raises(kind, match=f"^concat: .*{message}"):
        concat(batches, pad=pad)
