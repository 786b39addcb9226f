"""zarr, xarray Datasets, TensorDicts, and dataclasses that are or hold arrays."""

import dataclasses

import numpy as np
import pytest
import torch
import xarray as xr
import zarr
from tensordict import TensorDict, lazy_stack, tensorclass

from tests.convert.support import assert_array, assert_tensor
from tests.readers.support import ENTRIES, TABLE_ENTRIES, over
from torchferry import collate, numpy_op, tensor, to_numpy, to_torch


@over("convert", ENTRIES)
def test_a_zarr_array(tmp_path, convert):
    stored = zarr.create_array(tmp_path, shape=(2, 3), chunks=(1, 2), dtype=">i2", fill_value=7)
    stored[0] = [1, 2, 3]
    assert_tensor(convert(zarr.open_array(tmp_path, mode="r")), [[1, 2, 3], [7, 7, 7]], torch.int16)


def test_a_zarr_group_is_a_dict():
    group = zarr.group()
    group["b"], group["a/c"] = np.arange(2), np.ones(1)
    columns = to_torch(group)
    assert (columns["b"].tolist(), columns["a"]["c"].tolist()) == ([0, 1], [1])
    with pytest.raises(ValueError, match="cannot be shared"):
        to_torch(group, copy=False)


DATASET = xr.Dataset({"a": ("x", [1, 2]), "b": ("x", [0.5, 1.5])}, {"x": [10, 20]})


@over("convert", {**TABLE_ENTRIES, "to_numpy": to_numpy})
def test_a_dataset_is_a_dict_of_its_variables(convert):
    for dataset in DATASET, DATASET.chunk(1):
        columns = convert(dataset)
        assert {k: v.tolist() for k, v in columns.items()} == {"a": [1, 2], "b": [0.5, 1.5]}


def test_a_dataset_along_one_dimension_is_a_matrix():
    for x in DATASET, [DATASET.isel(x=0), DATASET.isel(x=1)[["b", "a"]]]:
        assert_tensor(tensor(x), [[1, 0.5], [2, 1.5]], torch.float64)
    with pytest.raises(ValueError, match="along several dimensions"):
        tensor(xr.Dataset({"a": ("x", [1, 2]), "b": ("y", [3, 4])}))


@dataclasses.dataclass
class Stored:
    values: list

    def __array__(self, dtype=None, copy=None):
        return np.array(self.values)


@dataclasses.dataclass
class Shaped(Stored):
    shape = property(lambda self: self.values.shape)
    dtype = property(lambda self: self.values.dtype)


@over("convert", ENTRIES)
@pytest.mark.parametrize("x", [Stored([1, 2]), Shaped(np.array([1, 2]))])
def test_a_dataclass_that_is_an_array_is_converted(x, convert):
    assert_tensor(convert(x), [1, 2], torch.int64)


def test_a_dataclass_that_holds_arrays_comes_back():
    x = Stored([np.arange(2)])
    assert_tensor(to_torch(x).values[0], [0, 1], torch.int64)
    assert_array(to_numpy(to_torch(x)).values[0], [0, 1], "int64")
    assert_tensor(collate([x, x]).values[0], [[0, 1], [0, 1]], torch.int64)


def test_a_dataclass_of_numbers_is_a_record():
    batch = collate([Stored(1), Stored(2)])
    assert (type(batch), batch.values.tolist()) == (Stored, [1, 2])


@tensorclass
class Step:
    reward: torch.Tensor
    name: str


def steps():
    rewards = {"reward": torch.tensor([1.0, 2.0]), "name": "a"}
    return TensorDict({**rewards, "next": {"done": torch.tensor([0, 1])}}, [2], names=["t"])


def test_a_tensordict_becomes_a_dict_of_arrays():
    x = steps()
    arrays = to_numpy(x)
    assert type(arrays) is type(arrays["next"]) is dict
    assert_array(arrays["next"]["done"], [0, 1], "int64")
    assert arrays["name"] == "a"
    assert np.shares_memory(arrays["reward"], x["reward"].numpy())
    for other in Step(x["reward"], "a", batch_size=[2]), lazy_stack(x.unbind(0)):
        assert_array(to_numpy(other)["reward"], [1, 2], "float32")


def test_a_tensordict_of_tensors_stays_one():
    x = steps()
    assert to_torch(x)["reward"] is x["reward"]
    cast = to_torch(x, dtypes={"done": "bool"}).clone()
    assert (cast.batch_size, cast.names, cast["name"]) == ((2,), ["t"], "a")
    assert (cast["next", "done"].dtype, x["next", "done"].dtype) == (torch.bool, torch.int64)
    step = to_torch(Step(x["reward"], "a", batch_size=[2]), dtype="float64")
    assert (type(step), step.reward.dtype, step.name) == (Step, torch.float64, "a")


def test_a_lazy_stack_of_several_shapes():
    x = lazy_stack([TensorDict(a=torch.ones(n)) for n in (1, 2)])
    assert [part["a"].tolist() for part in to_numpy(x)] == [[1], [1, 1]]
    assert to_torch(x, dtype="int8")[1]["a"].dtype == torch.int8


@pytest.mark.parametrize("options", [{}, {"dtypes": {"reward": "float64"}}])
def test_tensordicts_collate_to_one(options):
    batch = collate([steps(), steps()], **options)
    assert (type(batch), batch.batch_size, batch["next"].batch_size) == (TensorDict, (2, 2), (2, 2))
    assert_tensor(batch["reward"], [[1, 2]] * 2, torch.float64 if options else torch.float32)
    assert batch[1, 0]["name"] == "a"


def test_tensordicts_are_padded():
    samples = [TensorDict(ids=torch.arange(1, n)) for n in (2, 3)]
    assert collate(samples, pad=0)["ids"].tolist() == [[1, 0], [1, 2]]


def test_a_tensordict_is_a_matrix_with_its_gradient():
    a = torch.tensor([1.0, 2.0], requires_grad=True)
    matrix = tensor(TensorDict({"a": a, "n": torch.tensor([3, 2**24 + 1])}, [2]))
    assert_tensor(matrix.detach(), [[1, 3], [2, 2**24 + 1]], torch.float64)
    matrix.sum().backward()
    assert a.grad.tolist() == [1, 1]


@pytest.mark.parametrize("x", [steps(), DATASET.rename(a="reward")])
def test_an_op_gets_the_arrays_of_a_group(x):
    op = numpy_op(lambda x: np.array(x["reward"], "f4"), out=lambda x: torch.empty(2))
    assert op(x).tolist() == [1, 2]
