"""TensorDicts are split, joined and stored with all their entries."""

import pytest
import torch

from torchferry import collate, tensor, to_numpy, to_torch
from torchferry.data import concat, to_arrow, uncollate

tensordict = pytest.importorskip("tensordict")
TensorDict = tensordict.TensorDict


@tensordict.tensorclass
class Step:
    x: torch.Tensor
    name: str


def batch(start, names):
    x = torch.arange(start, start + 4.0).reshape(2, 2)
    entries = {"x": x, "inner": {"y": x[:, 0]}, "name": tensordict.NonTensorStack(*names)}
    return TensorDict({**entries, "run": f"run {start}"}, [2], names=["row"])


def partial(nested=False):
    members = [{"a": torch.ones(2), "b": torch.ones(2)}, {"a": torch.zeros(2)}]
    return tensordict.lazy_stack([TensorDict({"n": m} if nested else m, []) for m in members])


def test_uncollate_gives_the_samples():
    _, second = uncollate(batch(0, "ab"), keep=["name"])
    assert (type(second), second.batch_size) == (TensorDict, ())
    assert (second["x"].tolist(), second["inner", "y"].item()) == ([2, 3], 2)
    assert (second["name"], second["run"]) == ("b", "run 0")
    _, step = uncollate({"step": Step(torch.arange(2), "s", batch_size=[2])})
    assert (type(step["step"]), step["step"].x.item(), step["step"].name) == (Step, 1, "s")
    assert [s["x"].item() for s in uncollate(TensorDict({"x": torch.arange(2)}, []))] == [0, 1]


def test_concat_joins_every_entry():
    whole = concat([batch(0, "ab"), batch(4, "cd")])
    assert (whole.batch_size, whole.names) == ((4,), ["row"])
    assert whole["inner", "y"].tolist() == [0, 2, 4, 6]
    assert list(whole["name"]) == list("abcd")
    assert list(whole["run"]) == ["run 0", "run 0", "run 4", "run 4"]
    assert to_arrow(whole)["name"].to_pylist() == list("abcd")
    steps = concat([Step(torch.ones(1, n), f"s{n}", batch_size=[1]) for n in (1, 2)], pad=0)
    assert (type(steps), steps.x.tolist()) == (Step, [[1, 0], [1, 1]])
    assert [step.name for step in uncollate(steps)] == ["s1", "s2"]


@pytest.mark.parametrize("nested", [False, True])
def test_a_key_that_only_some_members_have_is_kept(nested):
    def keys(members):
        return [sorted((m["n"] if nested else m).keys()) for m in members]

    stack, expected = partial(nested), [["a", "b"], ["a"]]
    assert keys(to_numpy(stack)) == expected
    assert keys(to_torch(stack, dtype="float64")) == expected
    assert keys(uncollate(stack)) == expected
    assert keys(concat([stack, stack])) == expected * 2
    batched = collate([stack] * 3, dtype="float64")
    assert (batched.batch_size, keys(batched[2])) == ((3, 2), expected)
    rows = to_arrow(stack).to_pylist()
    assert [(row["n"] if nested else row)["b"] for row in rows] == [[1, 1], None]
    with pytest.raises(ValueError, match="members differ"):
        tensor(stack)


def test_collate_rounds_no_integer():
    with pytest.raises(ValueError, match="would round"):
        collate([TensorDict({"id": torch.tensor(value)}, []) for value in (2**24 + 1, 0.5)])


def test_members_of_several_shapes_are_rows():
    stack = tensordict.lazy_stack([TensorDict({"x": torch.ones(n)}, []) for n in (1, 2)])
    assert concat([stack, stack], pad=0)["x"].tolist() == [[1, 0], [1, 1]] * 2
    assert to_arrow(stack).to_pydict() == {"x": [[1], [1, 1]]}
