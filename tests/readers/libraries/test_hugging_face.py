"""Hugging Face datasets and their columns give what indexing them gives."""

import numpy as np
import pytest
import torch
from PIL import Image

from tests.readers.support import ENTRIES, over
from torchferry import collate, tensor, to_numpy, to_torch
from torchferry.data import Rows, to_arrow, uncollate

datasets = pytest.importorskip("datasets")

VIEWS = {
    "plain": lambda data: data,
    "selected": lambda data: data.select([2, 0]),
    "torch": lambda data: data.select([2, 0]).with_format("torch"),
    "numpy": lambda data: data.with_format("numpy"),
    "pandas": lambda data: data.with_format("pandas"),
    "transform": lambda data: data.with_transform(
        lambda batch: {**batch, "y": [2 * y for y in batch["y"]]}
    ),
}


@pytest.fixture(scope="module")
def data():
    return datasets.Dataset.from_dict(
        {
            "y": [1, 2, 3],
            "text": ["a", "b", "c"],
            "ids": [[1], [2, 3], [4, 5, 6]],
            "meta": [{"n": 7}, {"n": 8}, {"n": 9}],
        }
    )


@over("view", VIEWS)
@over("convert", {name: ENTRIES[name] for name in ENTRIES if name != "op"})
def test_a_column_gives_its_values(data, view, convert):
    shown = view(data)
    assert convert(shown["y"]).tolist() == np.asarray(shown[:]["y"]).tolist()


@over("view", VIEWS)
def test_a_dataset_gives_its_columns(data, view):
    shown = view(data)
    made, expected = to_torch(shown, pad=0), shown[:]
    assert made["y"].tolist() == np.asarray(expected["y"]).tolist()
    assert made["text"].tolist() == list(expected["text"])
    assert made["ids"].count_nonzero(1).tolist() == [len(row) for row in expected["ids"]]
    assert made["meta"]["n"].tolist() == [
        7 + int(i) for i in np.searchsorted(list("abc"), made["text"].astype(str))
    ]


def test_the_format_chooses_columns_and_dtypes(data):
    made = to_numpy(data.with_format("torch", columns=["y"], dtype=torch.int16))
    assert (list(made), made["y"].dtype) == (["y"], np.int16)
    assert list(to_torch(data.with_format(None, columns=["y"]))) == ["y"]


def test_other_entry_points_take_columns(data):
    assert to_torch(data["meta"]["n"]).tolist() == [7, 8, 9]
    assert tensor(data["ids"], pad=0)[0].tolist() == [1, 0, 0]
    assert collate(data["y"]).tolist() == [1, 2, 3]
    assert Rows({"y": data["y"]})[1] == {"y": 2}
    assert uncollate({"y": data["y"]})[1] == {"y": 2}
    assert to_arrow({"y": data["y"], "text": data["text"]}).to_pydict() == {
        "y": [1, 2, 3],
        "text": ["a", "b", "c"],
    }


def test_features_are_decoded():
    pixels = np.arange(24, dtype=np.uint8).reshape(2, 2, 2, 3)
    features = {"image": datasets.Image(), "grid": datasets.Array2D((2, 2), "int16")}
    columns = {"image": [Image.fromarray(p) for p in pixels], "grid": pixels[..., 0]}
    data = datasets.Dataset.from_dict(columns, datasets.Features(features))
    for made in to_torch(data), to_torch({name: data[name] for name in features}):
        assert (made["image"].dtype, made["image"].tolist()) == (torch.uint8, pixels.tolist())
        assert made["grid"].tolist() == pixels[..., 0].tolist()


def test_a_write_never_reaches_the_dataset(data):
    for view in VIEWS["plain"], VIEWS["numpy"]:
        to_torch(view(data)["y"]).zero_()
    assert data[:]["y"] == [1, 2, 3]


def test_a_stream_is_refused(data):
    with pytest.raises(TypeError, match="may have no end"):
        to_torch(data.to_iterable_dataset())
