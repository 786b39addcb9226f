"""The dtype option, and the checks of the other options."""

import itertools

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from tests.convert.support import DTYPES, assert_array, assert_tensor, bits, quiet_torch
from torchferry import to_numpy, to_torch

pytestmark = quiet_torch

ROUTES = {
    "array to tensor": lambda array, dtype: to_torch({"a": array}, dtype=dtype)["a"],
    "array to array": lambda array, dtype: to_numpy({"a": array}, dtype=dtype)["a"],
    "tensor to tensor": lambda array, dtype: to_torch({"a": to_torch(array)}, dtype=dtype)["a"],
    "tensor to array": lambda array, dtype: to_numpy({"a": to_torch(array)}, dtype=dtype)["a"],
}
routes = pytest.mark.parametrize("convert", ROUTES.values(), ids=ROUTES)


@pytest.mark.parametrize(
    "spec", [torch.float32, np.float32, np.dtype("f4"), "float32", "torch.float32", {float: "f4"}]
)
def test_a_dtype_has_many_spellings(spec):
    assert_tensor(to_torch(np.array([1.5]), dtype=spec), [1.5], torch.float32)
    assert_array(to_numpy(torch.tensor([1.5], dtype=torch.float64), dtype=spec), [1.5], "f4")


def test_a_mapping_changes_only_the_dtypes_that_it_names():
    batch = [
        np.ones(1),
        np.ones(1, ">f8"),
        torch.ones(1).double(),
        np.ones(1, "i8"),
        np.ones(1, "f4"),
    ]
    mapping = {torch.float64: "float32", "float32": torch.bfloat16}
    expected = ["float32"] * 3 + ["int64", "bfloat16"]
    assert [str(t.dtype)[6:] for t in to_torch(batch, dtype=mapping)] == expected
    assert [a.dtype.name for a in to_numpy(batch, dtype=mapping)] == expected


@routes
def test_every_pair_of_dtypes_casts(convert):
    for (_, source), (torch_target, target) in itertools.product(DTYPES, DTYPES):
        array = (
            np.array([1, 1, 1], source)
            if source.kind == "b"
            else np.array([1.0, 2, 4]).astype(source)
        )
        if "complex" in source.name and "complex" not in target.name and target.kind != "b":
            with pytest.raises(TypeError, match="imaginary part"):
                convert(array, torch_target)
            continue
        result = convert(array, torch_target)
        expected = np.array([1.0, 1, 1] if source.kind == "b" else [1.0, 2, 4]).astype(target)
        actual = bits(result) if isinstance(result, torch.Tensor) else result.tobytes()
        assert actual == expected.tobytes(), (source, target)


@routes
@pytest.mark.parametrize(
    ("values", "source", "target", "error", "words"),
    [
        ([[0, 1], [300, 400]], "i8", "uint8", OverflowError, r"\[1\]\[0\] is 300.*0 to 255"),
        ([0, -1], "i1", "uint64", OverflowError, r"\[1\] is -1"),
        ([2**63], "u8", "int64", OverflowError, rf"\[0\] is {2**63}"),
        ([2.0**63], "f8", "int64", OverflowError, r"\[0\] is"),
        ([2.0**31], "f4", "int32", OverflowError, r"\[0\] is"),
        ([1, np.nan], "f4", "int64", ValueError, r"\[1\] is nan"),
        ([1, np.nan], ml_dtypes.bfloat16, "int64", ValueError, r"\[1\] is nan"),
        (-np.inf, "f2", "int8", ValueError, " is -inf"),
        ([1j], "c8", "float32", TypeError, " is complex64"),
    ],
)
def test_a_cast_that_would_make_garbage_is_refused(convert, values, source, target, error, words):
    with pytest.raises(error, match=rf'x\["a"\]{words}.*dtype='):
        convert(np.array(values, source), target)


def test_the_first_bad_value_of_a_large_array_is_the_one_named():
    array = np.zeros((3, 100_000))
    array[2, [70_001, 90_000]] = 1e9
    with pytest.raises(OverflowError, match=r"x\[2\]\[70001\] is"):
        to_torch(array, dtype="int16")


@routes
def test_floats_truncate_up_to_the_very_limits(convert):
    assert convert(np.array([-128.9, -0.5, 127.9]), "int8").tolist() == [-128, 0, 127]
    assert convert(np.array([-0.9, 255.9]), "uint8").tolist() == [0, 255]


@given(
    hnp.arrays(hnp.integer_dtypes() | hnp.unsigned_integer_dtypes(), 3), st.sampled_from("bBhHiIlL")
)
def test_an_integer_cast_is_exact_or_refused(array, target):
    limits = np.iinfo(target)
    if all(limits.min <= value <= limits.max for value in array.tolist()):
        assert to_torch(array, dtype=target).tolist() == array.tolist()
    else:
        with pytest.raises(OverflowError):
            to_torch(array, dtype=target)


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn]
)
def test_floats_round_and_overflow_as_in_torch(dtype):
    array = np.random.default_rng(0).normal(0, 200, (2, 40_000))
    array[0, :2] = 1e300, np.inf
    expected = torch.from_numpy(array).to(dtype).double()
    for source in (array, array.astype(">f8"), array[::-1].copy()[::-1]):
        actual = to_torch(source, dtype=dtype).double()
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def test_a_cast_is_a_copy():
    for convert in (to_numpy, to_torch):
        for x in (np.ones(2), torch.ones(2).double()):
            with pytest.raises(ValueError, match="float64, and the dtype asked for is .*float32"):
                convert(x, dtype="float32", copy=False)
            assert convert(x, dtype="float64", copy=False).tolist() == [1, 1]


def test_a_cast_of_a_tensor_keeps_its_gradient():
    x = torch.ones(2, requires_grad=True)
    assert to_torch(x) is x
    assert to_torch(x, dtype="float32", device="cpu") is x
    (to_torch(x, dtype="float64").sum() + to_torch(x, copy=True).sum()).backward()
    assert x.grad.tolist() == [2, 2]


def test_a_tensor_without_readable_values_is_cast():
    x = torch.tensor([[1.5], [2.5]])
    assert torch.vmap(lambda row: to_torch(row, dtype="int8"))(x).tolist() == [[1], [2]]
    assert to_torch(x.to("meta"), dtype="int8").dtype == torch.int8


@pytest.mark.parametrize(
    "make",
    [
        torch.Tensor.to_sparse,
        torch.Tensor.to_sparse_csr,
        torch.nn.Parameter,
        torch.Tensor.to_mkldnn,
    ],
)
def test_the_range_check_sees_into_other_kinds_of_tensor(make):
    with pytest.raises(OverflowError, match="is 300"):
        to_torch(make(torch.tensor([[0.0, 300.0]])), dtype="uint8")


def test_a_range_check_leaves_its_tensor_resizable():
    x = torch.ones(2)
    to_torch(x, dtype="int8")
    to_numpy(x, dtype="int8")
    assert x.resize_(100).shape == (100,)


def test_to_numpy_casts_a_masked_array_and_keeps_its_mask():
    result = to_numpy(np.ma.array([1.0, np.nan], mask=[0, 1]), dtype="int8")
    assert (result.dtype, result.tolist()) == (np.int8, [1, None])


def test_to_numpy_casts_the_numbers_of_a_structured_array():
    table = np.array([("a", [1.5, 2], 3)], [("s", "U1"), ("x", "f8", 2), ("n", "i8")])
    result = to_numpy(table, dtype={"float64": "float32"})
    assert result.dtype == np.dtype([("s", "U1"), ("x", "f4", 2), ("n", "i8")])
    assert (result["s"][0], result["x"].tolist(), result["n"][0]) == ("a", [[1.5, 2]], 3)


def test_to_numpy_does_not_ignore_a_dtype_for_a_lone_array_of_strings():
    with pytest.raises(TypeError, match="cannot be cast to float32"):
        to_numpy(np.array(["1"]), dtype="float32")


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"dtype": "float33"}, TypeError, "dtype='float33'"),
        ({"dtype": str}, TypeError, "dtype=<class 'str'>"),
        ({"dtype": torch.qint8}, TypeError, "dtype=torch.qint8"),
        ({"dtype": {"price": "float32"}}, TypeError, "key 'price'"),
        ({"dtype": {"b": "float32"}}, TypeError, "key 'b'"),
        ({"dtype": {"float32": None}}, TypeError, "dtype=None"),
        ({"copy": "never"}, TypeError, "copy must be"),
        ({"fill_value": "0"}, TypeError, "fill_value must be a number"),
        ({"device": "gpu"}, ValueError, "device='gpu' is not a device"),
        ({"device": "cuda:99"}, RuntimeError, "device='cuda:99' is not available"),
    ],
)
def test_a_bad_option_is_refused_whatever_the_input(options, error, words):
    with pytest.raises(error, match=f"to_torch: .*{words}"):
        to_torch([], **options)
