"""categories="codes"."""

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch

from tests.convert.support import assert_tensor
from torchferry import tensor, to_torch

WORDS = pa.dictionary(pa.int8(), pa.string())
SIZES = pl.Enum(["s", "m", "l"])


def coded(indices, dictionary):
    return pa.DictionaryArray.from_arrays(pa.array(indices, pa.int8()), dictionary)


# Each gives the codes 2, missing, 0, 2.
COLUMNS = {
    "pandas": lambda: pd.Series(pd.Categorical(["l", None, "s", "l"], ["s", "m", "l"])),
    "pandas on arrow": lambda: pd.Series(COLUMNS["arrow"](), dtype=pd.ArrowDtype(WORDS)),
    "arrow": lambda: coded([2, None, 0, 2], ["s", "m", "l"]),
    "arrow numbers": lambda: coded([2, None, 0, 2], [0.5, 1.5, 2.5]),
    "arrow sliced": lambda: coded([1, 2, None, 0, 2], ["s", "m", "l"])[1:],
    "arrow null entry": lambda: coded([2, 3, 0, 2], ["s", "m", "l", None]),
    "arrow repeated entry": lambda: coded([2, None, 0, 3], ["s", "m", "l", "l"]),
    "arrow chunks": lambda: pa.chunked_array(
        [coded([], ["s", "m"]), coded([0, None], ["l"]), coded([1, 0], ["l", "s"])]
    ),
    "polars enum": lambda: pl.Series(["l", None, "s", "l"], dtype=SIZES),
    "polars categorical": lambda: pl.Series(["z", "c", None, "a", "c", "b"], dtype=pl.Categorical)[
        1:
    ],
}


@pytest.mark.parametrize("convert", [to_torch, tensor])
@pytest.mark.parametrize("make", COLUMNS.values(), ids=COLUMNS)
def test_codes_are_int64_and_a_null_is_missing(make, convert):
    codes = convert(make(), categories="codes", fill_value=-1)
    assert_tensor(codes[:4], [2, -1, 0, 2], torch.int64)
    with pytest.raises(ValueError, match=r"1 missing value \(first at row 1\)"):
        convert(make(), categories="codes")


@pytest.mark.parametrize(
    "make",
    [
        *(
            lambda rows, kind=kind: pa.chunked_array(
                [pa.array(rows[:2], kind(WORDS)), pa.array(rows, kind(WORDS))[2:]]
            )
            for kind in (pa.list_, pa.large_list, pa.list_view)
        ),
        lambda rows: pl.Series(rows, dtype=pl.List(pl.Enum(["a", "b", "c"]))),
        lambda rows: pl.Series(rows, dtype=pl.List(pl.Categorical)),
    ],
)
def test_codes_inside_lists(make):
    column = make([["a", "b"], [], ["c", None, "a"]])
    codes = to_torch(column, categories="codes", pad=9, fill_value=-1)
    assert_tensor(codes, [[0, 1, 9], [9, 9, 9], [2, -1, 0]], torch.int64)


@pytest.mark.parametrize(
    "column",
    [
        pa.FixedSizeListArray.from_arrays(coded([1, 1, 0, 1, 2, 0], ["s", "m", "l"]), 2)[1:],
        pl.Series([["s", "m"], ["l", "s"]], dtype=pl.Array(SIZES, 2)),
    ],
)
def test_codes_inside_lists_of_fixed_size(column):
    assert_tensor(to_torch(column, categories="codes"), [[0, 1], [2, 0]], torch.int64)


@pytest.mark.parametrize(
    "column", [pa.chunked_array([], WORDS), pl.Series([], dtype=pl.Categorical)]
)
def test_an_empty_column_has_codes(column):
    assert_tensor(to_torch(column, categories="codes"), [], torch.int64)


def test_a_table_of_codes_and_numbers_is_a_matrix():
    table = pa.table({"size": coded([1, 0], ["s", "m"]), "count": [5, 6]})
    assert_tensor(tensor(table, categories="codes"), [[1, 5], [0, 6]], torch.int64)
    with pytest.raises(ValueError, match=r'x\["size"\] cannot be shared.*is categorical'):
        to_torch(table, categories="codes", copy=False)


def test_the_values_of_polars_categories_through_arrow():
    column = pa.chunked_array(pl.Series(["b", None, "a"], dtype=pl.Categorical))
    assert to_torch([column])[0].tolist() == ["b", None, "a"]
