"""The conversion of each kind of column. Collate needs no cluster for it."""

import datetime
import decimal
import pickle

import ml_dtypes
import numpy as np
import pyarrow as pa
import pytest
import torch
from ray.data.extensions import (
    ArrowPythonObjectArray,
    ArrowTensorArray,
    ArrowVariableShapedTensorArray,
)

import torchferry
from tests.convert.test_devices import waits_for_the_device
from tests.versions import needs_hook
from torchferry import Pad
from torchferry.ray import Collate

CUBE = np.arange(24, dtype=np.float32).reshape(4, 2, 3)
NAN = float("nan")


def tensors(*rows):
    return ArrowVariableShapedTensorArray.from_numpy([np.array(row) for row in rows])


def objects(*rows):
    return ArrowPythonObjectArray.from_objects(list(rows))


def double(values):
    return torch.tensor(values, dtype=torch.float64)


def permuted(array):
    storage = pa.FixedSizeListArray.from_arrays(pa.array(array.ravel()), 6)
    kind = pa.fixed_shape_tensor(pa.float32(), [2, 3], permutation=[1, 0])
    return pa.ExtensionArray.from_storage(kind, storage)


NUMBERS = {
    "int64": (pa.array([2**53 + 1, 2, 3]), {}, torch.tensor([2**53 + 1, 2, 3])),
    "float64": (pa.array([1700000001.5, NAN]), {}, double([1700000001.5, NAN])),
    "float16": (pa.array(np.float16([1, 2])), {}, torch.tensor([1, 2]).half()),
    "bool": (pa.array([True, False, True]), {}, torch.tensor([True, False, True])),
    "dictionary": (pa.array([5, 6, 5]).dictionary_encode(), {}, torch.tensor([5, 6, 5])),
    "cast": (pa.array([1, 2]), {"dtypes": "bfloat16"}, torch.tensor([1, 2]).bfloat16()),
    "decimal": (
        pa.array([decimal.Decimal("1.5"), decimal.Decimal("2.0")]),
        {"dtypes": {"x": torch.float64}},
        double([1.5, 2]),
    ),
    "tensor": (ArrowTensorArray.from_numpy(CUBE), {}, torch.tensor(CUBE)),
    "bool tensor": (ArrowTensorArray.from_numpy(CUBE > 9), {}, torch.tensor(CUBE > 9)),
    "arrow tensor": (pa.FixedShapeTensorArray.from_numpy_ndarray(CUBE), {}, torch.tensor(CUBE)),
    "permuted tensor": (permuted(CUBE), {}, torch.tensor(CUBE).mT),
    "equal lists": (pa.array([[1, 2], [3, 4]]), {}, torch.tensor([[1, 2], [3, 4]])),
    "lists": (pa.array([[1, 2], [], [3]]), {"pad": -1}, torch.tensor([[1, 2], [-1, -1], [3, -1]])),
    "cast lists": (
        pa.array([[1, 2], [3]]),
        {"pad": {"x": 0.5}, "dtypes": torch.float32},
        torch.tensor([[1, 2], [3, 0.5]]),
    ),
    "bool lists": (
        pa.array([[True, True], [True]]),
        {"pad": 0},
        torch.tensor([[True, True], [True, False]]),
    ),
    "empty lists": (pa.array([[], []], pa.list_(pa.int32())), {}, torch.empty(2, 0).int()),
    "nested lists": (
        pa.array([[[1], [2, 3]], [], [[4]]]),
        {"pad": 0},
        torch.tensor([[[1, 0], [2, 3]], [[0, 0], [0, 0]], [[4, 0], [0, 0]]]),
    ),
    "variable tensors": (
        tensors([[1, 2]], [[3], [4]]),
        {"pad": 0},
        torch.tensor([[[1, 2], [0, 0]], [[3, 0], [4, 0]]]),
    ),
    "variable tensors that agree": (tensors([1, 2], [3, 4]), {}, torch.tensor([[1, 2], [3, 4]])),
    "null": (pa.array([2**53 + 1, None]), {"fill_value": -1}, torch.tensor([2**53 + 1, -1])),
    "null cast": (pa.array([1, None]), {"fill_value": NAN, "dtypes": float}, double([1, NAN])),
    "null element": (
        pa.array([[1, None], [3]]),
        {"fill_value": {"x": 9}, "pad": 0},
        torch.tensor([[1, 9], [3, 0]]),
    ),
    "null list": (
        pa.array([[1, 2], None, [3]]),
        {"fill_value": 9, "pad": 0},
        torch.tensor([[1, 2], [9, 9], [3, 0]]),
    ),
    "null tensor": (
        ArrowTensorArray.from_numpy(CUBE).take(pa.array([0, None])),
        {"fill_value": 0},
        torch.stack([torch.tensor(CUBE[0]), torch.zeros(2, 3)]),
    ),
    "only null tensors": (
        ArrowTensorArray.from_numpy(CUBE).take(pa.array([None, None], pa.int64())),
        {"fill_value": 1},
        torch.ones(2, 2, 3),
    ),
    "only nulls": (pa.nulls(2), {"fill_value": 7}, torch.tensor([7, 7])),
    "complex": (objects(0.1j, 2 + 0j), {}, torch.tensor([0.1j, 2], dtype=torch.complex128)),
    "pickled bfloat16": (
        objects(np.ones(2, ml_dtypes.bfloat16), None),
        {"fill_value": 0},
        torch.tensor([[1, 1], [0, 0]]).bfloat16(),
    ),
}


@pytest.mark.parametrize("copy", [None, True])
@pytest.mark.parametrize("case", NUMBERS)
def test_numbers_become_one_tensor_wherever_the_blocks_end(case, copy):
    array, options, expected = NUMBERS[case]
    for cut in range(len(array)):
        table = pa.table({"x": pa.chunked_array([array[:cut], array[cut:]])})
        for _ in range(2):  # the second pass would see a write that got through
            found = Collate(copy=copy, **options)(table)["x"]
            assert type(found) is torch.Tensor
            torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
            found.zero_()


@pytest.mark.parametrize(
    "rows",
    [
        ["a", None, "ccc"],
        [b"a", b"bb"],
        [["a"], ["b", "c"]],
        [datetime.date(2020, 1, 2), datetime.date(2021, 3, 4)],
        [decimal.Decimal("1.5"), decimal.Decimal("2.5")],
    ],
)
def test_other_columns_stay_arrays(rows):
    for column in (pa.array(rows), pa.chunked_array([pa.array(rows)[:1], pa.array(rows)[1:]])):
        found = Collate(fill_value=0, pad=0)(pa.table({"x": column}))["x"]
        assert found.tolist() == rows
        assert found.flags.writeable


def test_one_dtype_leaves_strings_and_objects_alone():
    table = pa.table(
        {"n": [1], "s": pa.array(["a"]).dictionary_encode(), "o": objects({1}), "z": pa.array([""])}
    )
    batch = Collate(dtypes=torch.float32)(table)
    assert batch["n"].dtype == torch.float32
    assert [batch[name].tolist() for name in "soz"] == [["a"], [{1}], [""]]


def test_structs_become_dicts_with_options_of_their_own():
    table = pa.table({"s": [{"a": 1, "b": [1, 2], "c": "x"}, {"a": 2, "b": [3], "c": "y"}]})
    found = Collate(pad={"s": 0}, dtypes={"s": {"a": torch.int8}})(table)["s"]
    torch.testing.assert_close(found["a"], torch.tensor([1, 2], dtype=torch.int8))
    assert found["b"].tolist() == [[1, 2], [3, 0]]
    assert found["c"].tolist() == ["x", "y"]


SAMPLES = [
    {"ids": np.array([7, 8, 9]), "x": np.float64(0.5), "n": np.int32(1)},
    {"ids": np.array([5]), "x": np.float64(NAN), "n": None},
    {"ids": np.array([6, 4]), "x": np.float64(2), "n": np.int32(3)},
]


@pytest.mark.parametrize(
    "options",
    [
        {"pad": {"ids": Pad(-1, side="left", multiple_of=4, mask="mask", lengths="length")}},
        {"pad": 0, "dtype": {"float64": "float32"}, "dtypes": {"ids": "int16"}},
        {"pad": 0, "dtype": "float16"},
        {"pad": 0, "nan_is_missing": True},
        {"keep": ["ids"]},
    ],
    ids=str,
)
def test_options_mean_what_they_mean_in_collate(options):
    table = pa.Table.from_pylist(SAMPLES)
    expected = torchferry.collate(SAMPLES, fill_value=2, **options)
    collate = Collate(fill_value=2, **options)
    for batch in (table, table, pa.concat_tables([table[:1], table[1:]])):
        torch.testing.assert_close(collate(batch), expected, rtol=0, atol=0, equal_nan=True)


def test_a_mask_may_not_take_the_name_of_a_column():
    collate = Collate(pad={"ids": Pad(mask="n")})
    with pytest.raises(ValueError, match="has a field 'n' already"):
        collate(pa.table({"ids": [[1], [2, 3]], "n": [1, 2]}))


def test_codes_keep_their_meaning_from_batch_to_batch():
    def block(*words):
        column = pa.array(words).dictionary_encode()
        lists = pa.ListArray.from_arrays(range(len(words) + 1), column)
        return pa.table({"c": column, "l": lists, "s": pa.StructArray.from_arrays([column], "c")})

    collate = Collate(categories=["b", "a", "c"], fill_value=-1)
    for words, codes in [(("b", "a", None), [0, 1, -1]), (("c", "a", "b"), [2, 1, 0])]:
        batch = collate(block(*words))
        assert batch["c"].tolist() == batch["l"][:, 0].tolist() == batch["s"]["c"].tolist() == codes
    # Another process may meet the same values in another order.
    for name in "cls":
        with pytest.raises(ValueError, match="several codes. List the values"):
            Collate(categories="codes")(block("a", "b").select([name]))


@pytest.mark.parametrize("zone", [None, "Asia/Tokyo"])
def test_times_keep_their_zone_or_become_ticks(zone):
    column = pa.array([5000, 6000], pa.timestamp("ms", zone))
    table = pa.table({"t": pa.chunked_array([column[:1], column[1:]])})
    assert Collate()(table)["t"].tolist() == column.to_pylist()
    assert Collate(dtypes={"t": "int64"})(table)["t"].tolist() == [5000, 6000]


def test_records_of_tensors_are_collated():
    rows = [{"x": torch.full((i + 1,), 2.0), "y": i, "name": "ab"[i]} for i in range(2)]
    pairs = [(torch.ones(2, 2), torch.tensor(i)) for i in range(2)]
    table = pa.table({"item": objects(*rows), "pair": objects(*pairs)})
    batch = Collate(pad={"x": 0})(pa.concat_tables([table[:1], table[1:]]))
    assert batch["item"].pop("name") == ["a", "b"]
    expected = {
        "item": {"x": torch.tensor([[2.0, 0], [2, 2]]), "y": torch.tensor([0, 1])},
        "pair": [torch.ones(2, 2, 2), torch.tensor([0, 1])],
    }
    torch.testing.assert_close(batch, expected)
    with pytest.raises(ValueError, match=r'batch\["item"\]\["x"\]\[1\] has shape.*pad='):
        Collate()(table)


@pytest.mark.gpu
def test_a_batch_of_many_columns_waits_once_for_the_device():
    table = pa.table({f"c{i}": np.full(256, i, ["f4", "i8"][i % 2]) for i in range(20)})
    collate = Collate(device="cuda")
    with waits_for_the_device(1):
        batch = collate(table)
    assert list(batch) == list(dict(batch)) == table.column_names
    assert [(t.is_cuda, t[-1].item()) for t in batch.values()] == [(True, i) for i in range(20)]


def test_an_empty_table_keeps_its_columns():
    table = pa.table({"n": [1], "t": ArrowTensorArray.from_numpy(CUBE[:1]), "s": ["a"]})
    batch = Collate()(table.slice(0, 0))
    assert [tuple(column.shape) for column in batch.values()] == [(0,), (0, 2, 3), (0,)]
    assert batch["n"].dtype == torch.int64


@pytest.mark.parametrize(
    ("column", "options", "kind", "message"),
    [
        ([1, None, None], {}, ValueError, r"2 missing values \(first at row 1\).*fill_value="),
        ([[1, None]], {}, ValueError, "missing value.*fill_value="),
        ([1, None], {"fill_value": NAN}, ValueError, "cannot hold fill_value=nan.*dtype="),
        ([[1], [2, 3]], {}, ValueError, r"\[1\] has shape \(2,\).*pad=0.*keep="),
        ([[1], [2, 3]], {"pad": 0.5}, ValueError, "pad"),
        ([1, 300], {"dtypes": "uint8"}, OverflowError, "is 300.*dtype="),
        (["a"], {"dtypes": {"x": "int64"}}, TypeError, "does not hold numbers"),
        ([[1], [2, 3]], {"pad": 0, "copy": False}, ValueError, "copy=None"),
        pytest.param(
            [1, None],
            {"fill_value": 0, "copy": False},
            ValueError,
            "missing values.*copy=None",
            marks=needs_hook,
        ),
        ([True], {"copy": False}, ValueError, "bits.*copy=None"),
        ([1], {"dtypes": "int32", "copy": False}, ValueError, "int32.*copy=None"),
        (pa.chunked_array([[1], [2]]), {"copy": False}, ValueError, "several blocks"),
    ],
)
def test_a_bad_column_is_named(column, options, kind, message):
    with pytest.raises(kind, match=rf'^Collate: batch\["x"\].*{message}'):
        Collate(**options)(pa.table({"x": column}))


def test_two_columns_of_one_name_are_refused():
    with pytest.raises(ValueError, match="2 columns named 'x'"):
        Collate()(pa.table([[1], [2]], names=["x", "x"]))


@pytest.mark.parametrize("argument", ["dtypes", "pad", "fill_value"])
def test_a_misspelt_column_is_refused_but_a_spare_one_is_not(argument):
    value = "int64" if argument == "dtypes" else 0
    table = pa.table({"label": [1]})
    with pytest.raises(ValueError, match=f"no field 'lable', which {argument}= names"):
        Collate(**{argument: {"lable": value}})(table)
    assert Collate(**{argument: {"label": value, "spare": value}})(table)["label"].tolist() == [1]


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ({"dtypes": "text"}, TypeError),
        ({"pad": {"x": "a"}}, TypeError),
        ({"fill_value": "a"}, TypeError),
        ({"copy": "yes"}, TypeError),
        ({"copy": False, "device": "meta"}, ValueError),
    ],
)
def test_bad_options_are_refused_at_once(options, kind):
    with pytest.raises(kind, match=f"^Collate(, field 'x')?: .*{next(iter(options))}"):
        Collate(**options)


@needs_hook
@pytest.mark.parametrize(
    ("rows", "copy", "shares"),
    [(8, None, False), (8, False, True), (50_000, None, True), (50_000, True, False)],
)
def test_what_is_shared(rows, copy, shares):
    source = np.ones(rows)
    found = Collate(copy=copy)(pa.table({"x": source}))["x"]
    assert np.shares_memory(torchferry.to_numpy(found), source) == shares
    found += 1
    assert (source == 1).all()


def test_every_tensor_reaches_the_device():
    table = pa.table({"n": [1], "s": [{"a": [1.0]}], "text": ["a"]})
    batch = pickle.loads(pickle.dumps(Collate(device="meta")))(table)
    assert batch["n"].is_meta
    assert batch["s"]["a"].is_meta


@pytest.mark.gpu
def test_a_device_with_no_index_is_that_of_the_process_that_loads_it():
    pickled = pickle.dumps(Collate(device="cuda"))
    with torch.cuda.device(torch.cuda.device_count() - 1):
        collate = pickle.loads(pickled)
    assert collate(pa.table({"n": [1]}))["n"].device.index == torch.cuda.device_count() - 1


def test_the_default_device_plays_no_part():
    with torch.device("meta"):
        batch = Collate(pad=0)(pa.table({"n": [1, 2], "l": [[1], [2, 3]], "b": [True, False]}))
    assert all(column.is_cpu for column in batch.values())


@pytest.mark.skipif(torch.accelerator.is_available(), reason="there is an accelerator")
def test_pinning_needs_an_accelerator():
    with pytest.raises(RuntimeError, match="pin_memory=False"):
        Collate(pin_memory=True)


@pytest.mark.parametrize("options", [{}, {"fill_value": -1}, {"categories": {"a": [3, 2, 1]}}])
def test_a_batch_does_not_depend_on_the_batches_before_it(options):
    def outcome(collate, table):
        try:
            return {name: (x.dtype, x.tolist()) for name, x in collate(table).items()}
        except ValueError as error:
            return str(error)

    tables = [
        {"a": [1, 2], "b": [[0.5], [1.5, 2.5]]},
        {"a": [3, 1], "b": [[], [4.5]]},
        {"a": [None, 2], "b": [None, [1.5, None]]},
        {"a": [1.0, 2.0], "b": [[1], [2]]},
        {"b": [[3], [4]], "a": [2.0, 3.0]},
        {"b": [[5], [6]], "a": [3.0, 3.0], "c": [True, False]},
    ]
    options = {"pad": {"b": Pad(0, mask="mask")}, **options}
    used = Collate(**options)
    for table in map(pa.table, tables):
        assert outcome(used, table) == outcome(Collate(**options), table)
