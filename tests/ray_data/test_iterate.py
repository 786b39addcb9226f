"""iter_torch_batches, compared with Ray's own."""

import gc
import itertools
import pickle
import threading
import time

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import ray.data
import torch

import torchferry
from tests.versions import needs_hook
from torchferry.ray import Collate, iter_torch_batches

pytestmark = [pytest.mark.xdist_group("ray"), pytest.mark.usefixtures("cluster")]


def from_blocks(*blocks):
    return ray.data.from_arrow([pa.table(block) for block in blocks])


def tens(shape, blocks=2):
    return ray.data.from_numpy([np.full(shape, 10.0)] * blocks).materialize()


def assert_same(ours, theirs):
    torch.testing.assert_close(list(ours), list(theirs), rtol=0, atol=0, equal_nan=True)


@pytest.fixture(scope="module")
def uneven(cluster):
    """100 rows in blocks of many sizes, empty ones too. A batch of 24 takes the thread."""
    from ray.data.extensions import ArrowTensorArray

    rng = np.random.default_rng(0)
    images = rng.random((100, 3, 64, 64), np.float32)
    table = pa.table(
        {
            "id": np.arange(100),
            "x": rng.random(100),
            "flag": rng.random(100) < 0.5,
            "image": ArrowTensorArray.from_numpy(images),
        }
    )
    edges = [0, 0, 37, 38, 38, 41, 90, 100]
    return from_blocks(*(table[a:b] for a, b in itertools.pairwise(edges)))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"batch_size": None},
        {"batch_size": 1},
        {"batch_size": 7, "prefetch_batches": 0},
        {"batch_size": 24},
        {"batch_size": 24, "drop_last": True},
        {"batch_size": 101, "drop_last": True},
        {"batch_size": 16, "dtypes": torch.float16},
        {"dtypes": dict.fromkeys(["id", "x", "flag", "image"], torch.float32) | {"id": torch.int8}},
        {"batch_size": 8, "local_shuffle_buffer_size": 20, "local_shuffle_seed": 1},
        {
            "batch_size": 24,
            "local_shuffle_buffer_size": 1,
            "local_shuffle_seed": 2,
            "drop_last": True,
        },
    ],
    ids=str,
)
def test_batches_are_rays(uneven, options):
    expected = list(uneven.iter_torch_batches(**options))
    batches = iter_torch_batches(uneven, **options)
    assert_same(batches, expected)
    assert_same(batches, expected)
    assert_same(iter_torch_batches(uneven.iterator(), **options), expected)
    collate = Collate(dtypes=options.get("dtypes"))
    rest = {name: value for name, value in options.items() if name != "dtypes"}
    assert_same(uneven.iter_torch_batches(collate_fn=collate, **rest), expected)


def test_the_seed_alone_decides_the_shuffle(uneven):
    def order(seed, prefetch):
        batches = iter_torch_batches(
            uneven,
            batch_size=24,
            local_shuffle_buffer_size=50,
            local_shuffle_seed=seed,
            prefetch_batches=prefetch,
        )
        return [row for batch in batches for row in batch["id"].tolist()]

    assert order(0, 0) == order(0, 4) != order(1, 4)
    assert sorted(order(None, 1)) == list(range(100))


@pytest.mark.parametrize("shape", [(64,), (64, 4096)], ids=["copied", "shared"])
@pytest.mark.parametrize("route", ["ours", "collate", "pandas"])
def test_a_write_does_not_reach_the_next_epoch(shape, route):
    dataset = tens(shape)
    if route == "pandas":
        dataset = ray.data.from_pandas(pd.DataFrame({"data": np.full(np.prod(shape), 10.0)}))
        batches = iter_torch_batches(dataset, batch_size=None)
    elif route == "collate":
        batches = dataset.iter_torch_batches(batch_size=24, collate_fn=Collate())
    else:
        batches = iter_torch_batches(dataset, batch_size=24)
    for _ in range(3):
        for batch in batches:
            assert batch["data"].mean() == 10
            batch["data"] -= 1
            assert batch["data"].mean() == 9


@pytest.mark.parametrize("shape", [(64,), (64, 4096)], ids=["copied", "shared"])
def test_batches_are_independent(shape):
    first, second, *_ = (b["data"] for b in iter_torch_batches(tens(shape), batch_size=8))
    weight = torch.ones((), dtype=torch.float64, requires_grad=True)
    loss = (weight * first).sum()
    second.zero_()
    loss.backward()
    assert weight.grad == 10 * first.numel()
    assert first.untyped_storage().nbytes() == first.nbytes
    assert len(pickle.dumps(first)) < first.nbytes + 1000


@needs_hook
def test_large_batches_share_the_object_store_and_outlive_the_dataset():
    torchferry.to_torch(np.frombuffer(bytes(8)), copy=False)  # builds the hook on a new machine
    dataset = tens((64, 4096), blocks=1)
    block = next(iter(dataset.iter_batches(batch_size=None)))["data"]
    shared, copied = (
        next(iter(iter_torch_batches(dataset, batch_size=8, copy=copy)))["data"]
        for copy in (None, True)
    )
    assert np.shares_memory(torchferry.to_numpy(shared), block)
    assert not np.shares_memory(torchferry.to_numpy(copied), block)
    del dataset, block
    gc.collect()
    others = [ray.put(np.zeros((64, 4096))) for _ in range(8)]
    assert (shared == 10).all(), f"{len(others)} later objects took its place"


def test_lists_are_padded_to_the_longest_of_their_batch():
    rows = [{"tokens": list(range(i % 5)), "text": str(i)} for i in range(23)]
    dataset = ray.data.from_items(rows, override_num_blocks=23)
    batches = list(iter_torch_batches(dataset, batch_size=3, pad=-1))
    assert len(batches) == 8
    for start, batch in zip(itertools.count(0, 3), batches):
        part = rows[start : start + 3]
        tokens = [torch.tensor(row["tokens"], dtype=torch.int64) for row in part]
        assert_same([batch["tokens"]], [torch.nn.utils.rnn.pad_sequence(tokens, True, -1)])
        assert batch["text"].tolist() == [row["text"] for row in part]


def test_tensors_that_differ_between_blocks_are_padded():
    dataset = ray.data.from_numpy([np.ones((1, 1, 2), np.uint8), np.ones((1, 2, 1), np.uint8)])
    (batch,) = iter_torch_batches(dataset, pad=0)
    assert batch["data"].tolist() == [[[1, 1], [0, 0]], [[1, 0], [1, 0]]]
    with pytest.raises(ValueError, match=r'batch\["data"\]\[1\] has shape \(2, 1\).*pad='):
        list(iter_torch_batches(dataset))


def test_a_block_of_none_takes_the_type_of_its_column():
    rows = [{"x": None, "s": None, "l": []}, {"x": 1.5, "s": "a", "l": [3]}]
    dataset = ray.data.from_items(rows, override_num_blocks=2)
    first, _ = iter_torch_batches(dataset, batch_size=1, fill_value=0)
    assert first.pop("s").tolist() == [None]
    assert_same([first], [{"x": torch.zeros(1).double(), "l": torch.zeros(1, 0).long()}])


def test_blocks_with_different_schemas():
    dataset = from_blocks({"x": [1]}, {"x": [2.5], "y": [7]})
    expected = {"x": torch.tensor([1, 2.5]).double(), "y": torch.tensor([0, 7])}
    assert_same(iter_torch_batches(dataset, fill_value=0), [expected])
    with pytest.raises(ValueError, match=r'batch\["y"\] has 1 missing value'):
        list(iter_torch_batches(dataset))
    with pytest.raises(ValueError, match=r'batch\["x"\] holds floats in one block'):
        list(iter_torch_batches(from_blocks({"x": [2**53 + 1]}, {"x": [2.5]})))
    with pytest.raises(TypeError, match=r'batch\["x"\] holds numbers in one block'):
        list(iter_torch_batches(from_blocks({"x": [1]}, {"x": ["a"]})))


@pytest.mark.filterwarnings("ignore:The inplace keyword")  # Ray's use of pandas
@pytest.mark.parametrize("shuffle", [None, 1])
def test_pandas_blocks(shuffle):
    frame = pd.DataFrame(
        {
            "nan": [np.nan] * 2,
            "nullable": pd.array([2**53 + 1, None]),
            "text": ["a", "b"],
            "tokens": [[1], [2, 3]],
            "image": [np.ones((2, 2), np.float32)] * 2,
            "ragged": [np.ones(1), np.ones(2)],
        }
    )
    dataset = ray.data.from_pandas(frame)
    (batch,) = iter_torch_batches(dataset, pad=0, fill_value=5, local_shuffle_buffer_size=shuffle)
    order = np.argsort(batch.pop("text"))
    expected = {
        "nan": torch.full((2,), np.nan).double(),
        "nullable": torch.tensor([2**53 + 1, 5]),
        "tokens": torch.tensor([[1, 0], [2, 3]]),
        "image": torch.ones(2, 2, 2),
        "ragged": torch.tensor([[1, 0], [1, 1]]).double(),
    }
    assert_same([{name: column[order] for name, column in batch.items()}], [expected])


@pytest.mark.parametrize("batch_size", [None, 4])
def test_empty_datasets_have_no_batches(batch_size):
    for dataset in (ray.data.from_items([]), from_blocks({"x": pa.array([], pa.int8())})):
        assert list(iter_torch_batches(dataset, batch_size=batch_size)) == []


def test_break_stops_the_work_and_the_next_epoch_starts_over():
    def executors():
        names = [thread.name for thread in threading.enumerate()]
        return {name for name in names if name.startswith(("StreamingExecutor", "torchferry"))}

    before = executors()
    dataset = ray.data.range_tensor(10**5, shape=(1024,), override_num_blocks=100)
    batches = iter_torch_batches(dataset)
    for _ in range(2):
        for batch in batches:
            assert batch["data"][:, 0].tolist() == list(range(256))
            assert executors() - before
            break
    for _ in range(300):
        if executors() <= before:
            break
        time.sleep(0.1)
    assert executors() <= before


def test_an_error_on_the_thread_reaches_the_loop():
    dataset = from_blocks({"x": pa.array([1.0] * 200_000 + [None])})
    with pytest.raises(ValueError, match=r'^iter_torch_batches: batch\["x"\].*row 200000'):
        list(iter_torch_batches(dataset, batch_size=None))


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ({"batch_size": 0}, ValueError),
        ({"batch_size": 2.0}, TypeError),
        ({"prefetch_batches": -1}, ValueError),
        ({"local_shuffle_buffer_size": 4, "batch_size": None}, ValueError),
    ],
)
def test_bad_options_are_refused_at_once(uneven, options, kind):
    with pytest.raises(kind, match=next(iter(options))):
        iter_torch_batches(uneven, **options)


def test_a_torch_dataset_gives_the_batches_of_its_loader():
    samples = [{"x": torch.full((2,), i), "y": i / 2} for i in range(5)]
    batches = iter_torch_batches(ray.data.from_torch(samples), batch_size=2)
    assert_same((batch["item"] for batch in batches), torch.utils.data.DataLoader(samples, 2))


def test_codes_need_the_same_categories_in_every_block():
    def blocks(*texts):
        return from_blocks(*({"c": pa.array(list(text)).dictionary_encode()} for text in texts))

    batches = iter_torch_batches(blocks("ba", "baa"), batch_size=3, categories="codes")
    assert [batch["c"].tolist() for batch in batches] == [[0, 1, 0], [1, 1]]
    for data in (blocks("ba", "ab"), blocks("ba").iterator()):
        with pytest.raises(ValueError, match="several codes. List the values"):
            list(iter_torch_batches(data, categories="codes"))


@pytest.mark.gpu
def test_ray_leaves_the_batches_of_collate_on_their_device(uneven):
    batches = list(uneven.iter_torch_batches(batch_size=24, collate_fn=Collate(device="cuda")))
    assert all(t.is_cuda for batch in batches for t in batch.values())
    on_host = [{name: t.cpu() for name, t in batch.items()} for batch in batches]
    assert_same(on_host, uneven.iter_torch_batches(batch_size=24))


def test_a_materialized_dataset_gives_the_batches_of_a_lazy_one():
    lazy = ray.data.range(50, override_num_blocks=4)
    stored = iter_torch_batches(lazy.materialize(), batch_size=8)
    for _ in range(2):
        assert_same(stored, iter_torch_batches(lazy, batch_size=8))


def test_data_must_come_from_ray():
    with pytest.raises(TypeError, match="data is a list"):
        iter_torch_batches([1])


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_pinned_and_cuda_batches(uneven, device):
    options = {"batch_size": 24, "device": device, "pin_memory": True}
    batches = list(iter_torch_batches(uneven, **options))
    assert_same(batches, uneven.iter_torch_batches(**options))
    assert all(t.is_cuda or t.is_pinned() for batch in batches for t in batch.values())
