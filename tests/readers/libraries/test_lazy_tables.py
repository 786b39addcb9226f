"""Tables that are yet to be computed give their columns."""

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset
import pytest

from tests.readers.support import TABLE_ENTRIES, over

COLUMNS = {"id": [2**53 + 1, 2], "x": [0.5, 1.5]}
LAZY = {
    "polars": lambda: pl.LazyFrame(COLUMNS),
    "arrow": lambda: pyarrow.dataset.dataset(pa.table(COLUMNS)),
    "scanner": lambda: pyarrow.dataset.dataset(pa.table(COLUMNS)).scanner(),
    "dask": lambda: pytest.importorskip("dask.dataframe").from_pandas(pd.DataFrame(COLUMNS), 2),
}


@over("convert", TABLE_ENTRIES)
@over("make", LAZY)
def test_each_column_keeps_its_values(make, convert):
    assert {name: column.tolist() for name, column in convert(make()).items()} == COLUMNS
