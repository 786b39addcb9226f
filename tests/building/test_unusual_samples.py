"""Samples that hold ordinary numbers in an unusual form."""

import numpy as np
import pytest
import torch

from torchferry import collate, to_torch


@pytest.mark.parametrize("empty", [[], np.array([]), torch.tensor([])], ids=type)
def test_an_empty_vector_is_padded_among_rows_with_further_axes(empty):
    rows = np.ones((2, 1), np.int64)
    assert collate([empty, rows], pad=0).tolist() == [[[0], [0]], [[1], [1]]]
    assert collate([rows, empty], pad=0).dtype == torch.int64


def test_a_unit_in_bytes_is_the_same_as_in_text():
    xr = pytest.importorskip("xarray")
    m, old, km = (xr.DataArray([1.0], attrs={"units": u}) for u in ("m", np.bytes_("m"), b"km"))
    assert collate([m, old]).tolist() == [[1], [1]]
    with pytest.raises(ValueError, match="unit km"):
        collate([m, km])


def test_a_data_tree_is_a_dict_of_its_arrays_and_groups():
    xr = pytest.importorskip("xarray", "2024.10")
    tree = xr.DataTree.from_dict({"g/h": xr.Dataset({"a": ("x", [1.0])})})
    assert to_torch(tree) == {"g": {"h": {"a": torch.ones(1)}}}
    assert collate([tree, tree])["g"]["h"]["a"].tolist() == [[1], [1]]


def test_an_hdf5_dtype_with_a_shape_adds_axes(tmp_path):
    with pytest.importorskip("h5py").File(tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset("a", (2,), dtype=("f4", (3,)))
        dataset[1] = np.arange(3, dtype="f4")
        assert to_torch(dataset).tolist() == [[0, 0, 0], [0, 1, 2]]


def test_tensordicts_with_a_string_are_padded():
    fields = {"n": {"a": torch.ones(3)}, "s": "text"}
    rows = pytest.importorskip("tensordict").TensorDict(fields, [3])
    batch = collate([rows[:1], rows], pad=0)
    assert batch["n", "a"].tolist() == [[1, 0, 0], [1, 1, 1]]
    assert batch[0, 0]["s"] == batch[1, 2]["s"] == "text"
