"""Peak memory, and forked processes."""

import multiprocessing
import tracemalloc

import numpy as np
import pandas as pd
import PIL.Image
import polars as pl
import pyarrow as pa
import pytest
import torch

from tests.convert.support import objects
from tests.platforms import needs_fork
from torchferry import to_torch

SIZE = 3_000_000


def values():
    return np.arange(SIZE) % 100


def with_nulls():
    return pa.array(values(), mask=values() == 7)


INPUTS = {
    "backwards and big-endian": lambda: values().astype(">f8")[::-1],
    "masked": lambda: np.ma.array(values(), mask=values() == 7),
    "object rows": lambda: objects(*values().reshape(100, -1)),
    "arrow chunks with nulls": lambda: pa.chunked_array([with_nulls()[:999], with_nulls()[999:]]),
    "arrow booleans": lambda: pa.array(values() > 7),
    "arrow lists": lambda: pa.FixedSizeListArray.from_arrays(with_nulls(), 10),
    "pandas nullable": lambda: pd.arrays.IntegerArray(values(), values() == 7),
    "pandas categorical": lambda: pd.Categorical.from_codes(values(), range(100)),
    "polars": lambda: pl.Series(with_nulls()),
    "image": lambda: PIL.Image.new("RGB", (1000, 1000)),
}


@pytest.mark.parametrize("make", INPUTS.values(), ids=INPUTS)
def test_joining_filling_and_casting_take_the_output_plus_a_tenth(make):
    source = make()
    to_torch(source, dtype="float32", fill_value=0)  # whatever it imports is not measured
    tracemalloc.start()
    try:
        tensor = to_torch(source, dtype="float32", fill_value=0, copy=True)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert tensor.nbytes <= peak <= 1.1 * tensor.nbytes


def convert_large_arrays():
    for dtype in ("float32", "bfloat16", "int8"):
        assert to_torch(np.ones(1_000_000)[::-1], dtype=dtype)[-1] == 1


@needs_fork
def test_arrays_convert_in_a_process_forked_after_a_threaded_op():
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        torch.ones(1_000_000).exp()
        child = multiprocessing.get_context("fork").Process(target=convert_large_arrays)
        child.start()
        child.join(60)
        child.kill()
    finally:
        torch.set_num_threads(threads)
    assert child.exitcode == 0
