"""Pad, keep, and the options by field name."""

import dataclasses
import datetime
import functools
import pathlib
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import DataCollatorWithPadding, PreTrainedTokenizerFast

from torchferry import Pad, collate, tensor, to_torch


def as_lists(batch):
    return {name: value.tolist() for name, value in batch.items()}


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({}, {}),
        ({"pad_to_multiple_of": 8}, {"multiple_of": 8}),
        ({"padding": "max_length", "max_length": 7}, {"length": 7}),
    ],
)
def test_one_call_gives_what_the_hugging_face_collator_gives(side, theirs, ours):
    words = Tokenizer(models.WordLevel({"?": 0, "[PAD]": 1, "a": 2, "b": 3, "c": 4}, "?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="[PAD]", padding_side=side
    )
    texts = ["a b c a b", "c", "b z"]
    samples = [{**tokenizer(text), "labels": i} for i, text in enumerate(texts)]
    expected = dict(DataCollatorWithPadding(tokenizer, **theirs)(samples))

    pad = functools.partial(Pad, side=side, **ours)
    pads = {name: pad(0) for name in tokenizer.model_input_names}
    batch = collate(samples, pad={**pads, "input_ids": pad(tokenizer.pad_token_id)})
    torch.testing.assert_close(batch, expected, rtol=0, atol=0)

    bare = [{"input_ids": sample["input_ids"]} for sample in samples]
    batch = collate(bare, pad={"input_ids": pad(tokenizer.pad_token_id, mask="attention_mask")})
    assert batch["attention_mask"].dtype == torch.bool
    assert as_lists(batch) == {name: expected[name].tolist() for name in batch}


def detection_samples():
    return [
        {
            "image": np.full((3, 2, 2), n, np.uint8),
            "target": {"boxes": torch.ones(n, 4), "labels": list(range(n))},
            "words": ["w"] * n,
            "path": pathlib.Path(f"{n}.jpg"),
            "taken": datetime.datetime(2020, 1, 1 + n),
        }
        for n in (2, 0, 1)
    ]


def test_kept_fields_are_lists_of_the_samples_own_values():
    samples = detection_samples()
    batch = collate(samples, keep=["target", "words", "path", "taken"])
    assert batch["image"].shape == (3, 3, 2, 2)
    for name in ("target", "words", "path", "taken"):
        assert list(map(id, batch[name])) == [id(sample[name]) for sample in samples]


@pytest.mark.parametrize("name", ["target", "words", "path"])
def test_a_field_that_cannot_be_stacked_is_refused_with_a_word_on_keep(name):
    with pytest.raises((TypeError, ValueError), match=rf"(?s){name}.*keep="):
        collate([{name: sample[name]} for sample in detection_samples()])


def test_boxes_are_padded_along_their_first_dimension():
    targets = [sample["target"] for sample in detection_samples()]
    pad = {"boxes": Pad(0, side="left", mask="real", lengths="count"), "labels": -1}
    batch = collate(targets, pad=pad)
    assert batch["boxes"].sum(2).tolist() == [[4, 4], [0, 0], [0, 4]]
    assert batch["real"].tolist() == [[True, True], [False, False], [False, True]]
    assert (batch["count"].dtype, batch["count"].tolist()) == (torch.int64, [2, 0, 1])
    assert batch["labels"].tolist() == [[0, 1], [-1, -1], [0, -1]]


def test_left_padding_keeps_gradients():
    rows = [torch.ones(n, requires_grad=True) for n in (2, 1)]
    (tensor(rows, pad=Pad(0, side="left", length=3)) * torch.tensor([1, 2, 3])).sum().backward()
    assert [row.grad.tolist() for row in rows] == [[2, 3], [3]]


def test_a_position_names_a_field_of_a_tuple():
    images, targets = collate([(np.ones(2), {"n": 1}), (np.ones(2), {})], keep=[1])
    assert (images.shape, targets) == ((2, 2), [{"n": 1}, {}])


@dataclasses.dataclass
class Sample:
    x: float
    weight: float | None = None


def test_a_field_that_is_none_in_every_sample_is_none():
    assert collate([Sample(1.0), Sample(2.0)]).weight is None
    assert collate([Sample(1.0)] * 2, fill_value={"weight": 1.0}).weight.tolist() == [1, 1]
    with pytest.raises(ValueError, match="weight.*fill_value="):
        collate([Sample(1.0), Sample(2.0, 0.5)])


@pytest.mark.parametrize(("value", "dtype"), [(-100, torch.int64), (0.0, torch.float64)])
def test_rows_with_no_element_take_the_dtype_of_the_pad_value(value, dtype):
    made = collate([{"y": []}] * 2, pad={"y": value})["y"]
    assert (made.shape, made.dtype) == ((2, 0), dtype)


def test_dtypes_wins_over_dtype():
    options = {"dtype": {"float64": "float32"}, "dtypes": {"time": "float64", "y": "int8"}}
    expected = {"x": torch.float32, "time": torch.float64, "y": torch.int8, "id": torch.int64}
    samples = [{"x": 0.5, "time": 1700000001.5, "y": 1, "id": 7}] * 2
    for batch in (collate(samples, **options), to_torch(pd.DataFrame(samples), **options)):
        assert {name: value.dtype for name, value in batch.items()} == expected
        assert batch["time"].tolist() == [1700000001.5] * 2


@pytest.mark.parametrize(
    "options",
    [{"pad": {"idz": 0}}, {"fill_value": {"idz": 0}}, {"dtypes": {"idz": "int8"}}, {"keep": "idz"}],
    ids=lambda options: next(iter(options)),
)
def test_a_name_that_matches_nothing_is_refused(options):
    with pytest.raises(ValueError, match="no field 'idz'"):
        collate([{"ids": [1]}], **options)
    if "keep" not in options:
        with pytest.raises(ValueError, match="no field 'idz'"):
            to_torch({"ids": np.ones(1)}, **options)


@pytest.mark.parametrize(
    ("pad", "error", "message"),
    [
        (lambda: {"ids": None}, TypeError, "field 'ids': pad must be a number.* not None"),
        (lambda: {"idz": 0}, ValueError, "'idz'"),
        (lambda: Pad(None), TypeError, "value must be a number"),
        (lambda: Pad(side="up"), ValueError, "side must be"),
        (lambda: Pad(multiple_of=0), ValueError, "at least 1"),
        (lambda: Pad(length=2.0), TypeError, "must be an int"),
        (lambda: Pad(length=5, multiple_of=2), ValueError, "not a multiple"),
        (lambda: Pad(mask=True), TypeError, "the name of a field"),
        (lambda: Pad(mask="m", lengths="m"), ValueError, "both name"),
        (lambda: {"ids": Pad(mask="y")}, ValueError, "has a field 'y' already"),
        (lambda: {"ids": Pad(length=1)}, ValueError, r"\[1\] has length 2"),
        (lambda: {"ids": 0, "y": Pad(length=1)}, ValueError, "no dense rows"),
    ],
)
def test_a_pad_that_cannot_be_followed_is_refused(pad, error, message):
    with pytest.raises(error, match=message):
        collate([{"ids": [1], "y": 0}, {"ids": [1, 2], "y": 1}], pad=pad())


def test_a_mask_needs_a_dict_to_go_in():
    with pytest.raises(ValueError, match="nowhere to go"):
        tensor([[1], []], pad=Pad(mask="m"))
    with pytest.raises(ValueError, match="nowhere to go"):
        collate([([1], 0), ([], 1)], pad={0: Pad(mask="m")})


def test_a_collate_with_options_can_go_to_a_spawned_worker():
    sent = pickle.dumps(functools.partial(collate, pad={"x": Pad(7, lengths="n")}))
    assert as_lists(pickle.loads(sent)([{"x": [1]}, {"x": []}])) == {"x": [[1], [7]], "n": [1, 0]}


def test_an_empty_cell_of_a_csv_file_can_be_filled(tmp_path):
    (tmp_path / "t.csv").write_text("a,b\n1,\n2,3\n")
    table = pd.read_csv(tmp_path / "t.csv")
    assert tensor(table, fill_value=0, nan_is_missing=True).tolist() == [[1, 0], [2, 3]]
    assert tensor(table, fill_value=0)[0, 1].isnan()
    with pytest.raises(ValueError, match="missing value"):
        tensor(table, nan_is_missing=True)
