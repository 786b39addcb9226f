"""Batches in a DataLoader, in StatefulDataLoader, and on two real ranks."""

import json
import os
import subprocess
import sys

import pytest
import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.data.epochs.support import TABLE, has_each_row_once, ids, write_files
from tests.platforms import HAS_FORK
from tests.snippets import ROOT
from torchferry.data import Batches

pytestmark = pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")

# A spawned worker takes seconds to start, and these tests start dozens.
each_kind_of_data = pytest.mark.parametrize(
    "data",
    [pytest.param("memory", marks=[] if HAS_FORK else pytest.mark.slow), "files"],
    indirect=True,
)


@each_kind_of_data
@pytest.mark.parametrize("persistent", [False, True])
def test_workers_give_the_batches_of_each_epoch(make, persistent):
    alone = make(seed=0)
    loader = DataLoader(make(seed=0), None, num_workers=2, persistent_workers=persistent)
    for _ in range(3):
        torch.manual_seed(0)  # so each epoch's workers have the same seeds
        assert sorted(ids(loader)) == sorted(ids(alone))
    assert len(loader) == len(alone)
    with pytest.raises(RuntimeError, match="StatefulDataLoader"):
        loader.dataset.state_dict()


def test_two_loops_at_once_each_have_every_row():
    loader = DataLoader(Batches(TABLE, 8, shuffle=True, pad=0), None, num_workers=2)
    first, second = map(ids, zip(*zip(loader, loader, strict=True), strict=True))
    assert has_each_row_once(first) and has_each_row_once(second) and first != second


def test_a_spawned_worker_counts_epochs_for_its_parent(tmp_path):
    folder = write_files(tmp_path)
    ours, alone = (Batches(folder, 8, shuffle=True, seed=0, pad=0) for _ in range(2))
    assert ids(DataLoader(ours, None, num_workers=1, multiprocessing_context="spawn")) == ids(alone)
    assert ids(ours) == ids(alone)


@each_kind_of_data
@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (2, True)])
def test_a_stateful_loader_resumes_exactly(data, workers, persistent):
    def make():
        batches = Batches(data, 20, shuffle=True, window=40, pad=0)
        return StatefulDataLoader(batches, None, num_workers=workers, persistent_workers=persistent)

    loader = make()
    ids(loader)
    rest, states = [], []
    for batch in loader:
        rest += ids([batch])
        states.append(loader.state_dict())
    finished, following = loader.state_dict(), ids(loader)
    del loader  # and with it any persistent workers
    for done in (1, len(rest) - 1):
        resumed = make()
        resumed.load_state_dict(states[done - 1])
        assert (ids(resumed), ids(resumed)) == (rest[done:], following)
    resumed = make()
    resumed.load_state_dict(finished)
    assert ids(resumed) == following


def test_two_ranks_alone_and_in_lightning_and_accelerate(tmp_path):
    folder = write_files(tmp_path / "rows")
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    loopback |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0", "WORLD_SIZE": "2"}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.data.epochs.one_rank", str(folder)],
            env=os.environ | loopback | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
            cwd=ROOT,
        )
        for rank in range(2)
    ]
    try:
        assert [rank.wait(240) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    assert "Pass shard=True" in first.pop("refusal")
    assert list(first) == ["made early", "budget", "workers", "lightning", "accelerate"]
    for name, epochs in first.items():
        assert len(epochs) == 2 and epochs[0] != epochs[1], name
        for ours, theirs in zip(epochs, second[name], strict=True):
            assert len(ours) == len(theirs) and has_each_row_once(ours + theirs), name
