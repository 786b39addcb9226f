import functools

import pytest

from tests.data.epochs.support import TABLE, write_files
from torchferry.data import Batches


@pytest.fixture(params=["memory", "files"])
def data(request, tmp_path):
    return TABLE if request.param == "memory" else write_files(tmp_path / "rows")


@pytest.fixture(params=[{"batch_size": 8}, {"budget": {"tokens": 40}}], ids=["size", "budget"])
def make(request, data):
    """Makes shuffled Batches of each kind of data, cut in each way."""
    return functools.partial(Batches, data, shuffle=True, window=30, pad=-1, **request.param)
