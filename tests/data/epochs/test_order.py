"""Which rows an epoch has, in which order and in which batches."""

import collections
import hashlib
import itertools
import json
import pickle
import threading

import numpy as np
import pytest
import torch

from tests.data.epochs.support import COUNT, LENGTHS, TABLE, flat, has_each_row_once, ids
from torchferry import Flat, Pad
from torchferry.data import Batches, Rows


def test_without_shuffle_the_rows_are_in_order(data):
    batches = Batches(data, 10, window=25, pad=0)
    expected = [list(range(COUNT)[start : start + 10]) for start in range(0, COUNT, 10)]
    assert ids(batches) == ids(batches) == expected and len(batches) == 11


def test_each_epoch_has_each_row_once_in_a_new_order(make):
    batches = make(seed=1)
    epochs = [ids(batches) for _ in range(3)]
    assert all(has_each_row_once(epoch) and len(epoch) == len(batches) for epoch in epochs)
    assert len(set(map(str, epochs))) == 3
    again = make(seed=1)
    again.set_epoch(2)
    assert ids(again) == epochs[2] and ids(make(seed=2)) != epochs[0]


def test_the_order_that_stored_states_stand_for():
    state = int.from_bytes(hashlib.sha256(b"(5, 0, 2, 0)").digest()[:8], "little")
    expected = []
    for row in range(50):  # Fisher and Yates's shuffle, with SplitMix64
        bits = state = (state + 0x9E3779B97F4A7C15) % 2**64
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
        place = (bits ^ bits >> 31) * (row + 1) >> 64
        expected.append(row)
        expected[place], expected[row] = row, expected[place]
    assert flat(ids(Batches({"id": np.arange(50)}, 4, shuffle=True, seed=5))) == expected


def test_every_order_is_as_likely():
    batches = Batches({"id": np.arange(3)}, 3, shuffle=True, seed=0)
    counts = collections.Counter(str(ids(batches)) for _ in range(1200))
    assert len(counts) == 6 and min(counts.values()) > 160


def test_the_default_seed_follows_torch(make):
    def first_epoch(seed):
        torch.manual_seed(seed)
        return ids(make())

    assert first_epoch(0) == first_epoch(0) != first_epoch(1)


def test_drop_last_leaves_out_other_rows_in_each_epoch(data):
    batches = Batches(data, 10, shuffle=True, seed=0, window=30, drop_last=True, columns="id")
    epochs = [ids(batches) for _ in range(4)]
    assert all(list(map(len, epoch)) == [10] * len(batches) == [10] * 10 for epoch in epochs)
    assert all(len(set(flat(epoch))) == 100 for epoch in epochs)
    assert len({row for epoch in epochs for row in flat(epoch)}) == COUNT


@pytest.mark.parametrize("ranks", [2, 3, 7])
def test_ranks_get_as_many_batches_and_share_the_rows(make, ranks):
    shares = [make(seed=0, shard=(rank, ranks)) for rank in range(ranks)]
    next(iter(shares[0]))  # a look at the data on one rank
    for _ in range(2):
        epochs = [ids(share) for share in shares]
        assert {*map(len, epochs), *map(len, shares)} == {len(shares[0])}
        assert has_each_row_once(flat(epochs)) and all(flat(epochs))


def test_any_number_of_rows_is_shared_or_refused():
    for count, size, ranks in itertools.product(range(14), [1, 2, 5], [1, 2, 3]):
        shares = [Batches({"id": np.arange(count)}, size, shard=(k, ranks)) for k in range(ranks)]
        if -(-count // (size * ranks)) * ranks > count:
            with pytest.raises(ValueError, match="cannot give . ranks the same number"):
                len(shares[0])
            continue
        epochs = [ids(share) for share in shares]
        assert flat(flat(epochs)) == list(range(count))
        assert len(set(map(len, epochs))) == 1 and all(0 < len(b) <= size for b in flat(epochs))


@pytest.mark.parametrize(
    "layout",
    [
        {"pad": 0},
        {"pad": Pad(multiple_of=8)},
        {"flat": Flat()},
        {"pad": Pad(length=4, truncate=True)},
    ],
    ids=str,
)
def test_a_budget_counts_padding_and_is_mostly_used(data, layout):
    batches = list(Batches(data, budget={"tokens": 48}, shuffle=True, seed=0, **layout))
    sizes = [batch["tokens"].numel() for batch in batches]
    assert max(sizes) <= 48 and np.mean(sizes) > 38
    assert has_each_row_once(batch["id"].tolist() for batch in batches)
    if layout == {"pad": 0}:
        assert sum(sizes) < 1.1 * LENGTHS.sum()


def test_two_budgets_and_another_axis():
    clips = [np.ones((2, n), np.float32) for n in LENGTHS[::-1]]
    data = {"tokens": TABLE["tokens"], "clip": clips}
    pad = {"tokens": 0, "clip": Pad(axis=-1)}
    for batch in Batches(data, budget={"tokens": 40, "clip": 30}, pad=pad):
        assert batch["tokens"].numel() <= 40 and batch["clip"][:, 0].numel() <= 30


def test_a_state_resumes_after_any_batch(make):
    whole = make(seed=3)
    expected = ids(whole) + ids(whole)
    batches, done = make(seed=3), 0
    for _ in batches:
        done += 1
        resumed = make()
        resumed.load_state_dict(json.loads(json.dumps(batches.state_dict())))
        resumed.set_epoch(0)  # as a trainer does
        assert ids(resumed) + ids(resumed) == expected[done:]
    resumed.load_state_dict(batches.state_dict())
    assert ids(resumed) == ids(pickle.loads(pickle.dumps(batches))) == expected[done:]


@pytest.mark.parametrize(
    ("change", "word"),
    [
        ({"batch_size": 5}, "batch_size"),
        ({"seed": 9}, "seed"),
        ({"shard": (0, 2)}, "ranks"),
        ({"data": TABLE[1:]}, "data"),
        ({"data": TABLE.take(np.arange(COUNT)[::-1])}, "data"),
    ],
)
def test_a_state_of_other_data_or_settings_is_refused(change, word):
    settings = {"data": TABLE, "batch_size": 4, "shuffle": True, "seed": 0, "pad": 0}
    state, other = Batches(**settings).state_dict(), Batches(**settings | change)
    with pytest.raises(ValueError, match=f"other data or settings: its {word} is"):
        other.load_state_dict(state | {"done": 2})
    assert ids(other) == ids(Batches(**settings | change))
    with pytest.raises(ValueError, match="has format 2"):
        other.load_state_dict(state | {"format": 2})


def test_threads_end_with_the_loop(data):
    before = set(threading.enumerate())
    large = {"x": np.zeros((8, 1 << 20), np.uint8)}
    for batches in (Batches(data, 4, window=8, pad=0), Batches(large, 2)):
        for _ in batches:
            break
        with pytest.raises(ZeroDivisionError):
            any(1 / 0 for _ in batches)
        assert len(list(batches)) == len(batches)
    assert set(threading.enumerate()) <= before


@pytest.mark.gpu
def test_batches_arrive_on_the_device(data):
    with torch.cuda.stream(torch.cuda.Stream()):
        batches = list(Batches(data, 16, window=32, pad=0, device="cuda"))
        assert all(tensor.is_cuda for batch in batches for tensor in batch.values())
        assert flat(ids(batches)) == list(range(COUNT))


@pytest.mark.gpu
@pytest.mark.simulated_gpu
def test_the_memory_of_a_batch_is_tied_to_the_stream_of_the_loop():
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        for batch in Batches(TABLE, 64, columns="id", device="cuda"):
            assert stream.recorded[-1] == (stream.cuda_stream, batch["id"].data_ptr())


class Doubled(Rows):
    def __getitem__(self, index):
        return {"id": 2 * super().__getitem__(index)["id"]}


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ({"batch_size": None}, TypeError, "either batch_size or a budget"),
        ({"budget": {"tokens": 9}}, TypeError, "either batch_size or a budget"),
        ({"batch_size": 0}, ValueError, "batch_size must be at least 1"),
        ({"window": 0.5}, TypeError, "window must be an integer"),
        ({"shard": (2, 2)}, ValueError, "shard must be"),
        ({"shard": (0, 2), "shuffle": True}, ValueError, "Pass seed="),
        ({"columns": ["di"]}, ValueError, "no column 'di'"),
        ({"pad": {"token": 0, "tokens": 0}}, ValueError, "no field 'token'"),
        ({"batch_size": None, "budget": {"id": 9}}, ValueError, r'\["id"\] has rows of shape \(\)'),
        ({"batch_size": None, "budget": {"tokens": 9}}, ValueError, "more than its budget of 9"),
        ({"data": Doubled(TABLE)}, TypeError, "a __getitem__ of its own"),
        ({"data": [1, 2]}, TypeError, "data is a list"),
    ],
)
def test_mistakes(arguments, kind, message):
    with pytest.raises(kind, match=f"^Batches: .*{message}"):
        list(Batches(**{"data": TABLE, "batch_size": 4, "pad": 0} | arguments))
