"""The same values give the same result, or the same kind of error, by every way in.

Each outcome is compared with one worked out in plain Python.
"""

import contextlib
import math

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torchferry
from tests.platforms import HAS_RAY
from torchferry import Pad, allow_numpy, collate, numpy_op, tensor, to_numpy, to_torch

identity = numpy_op(lambda x: x, signature="()->()", vectorized=True, name="agreement_identity")

CONTEXTS = {
    "plain": contextlib.nullcontext,
    "default device": lambda: torch.device("cpu"),
    "allow_numpy": allow_numpy,
    "inference mode": torch.inference_mode,
}


def in_context(name, call):
    """`call`, which takes one tensor, in the context of that name."""
    if name == "vmap":
        return lambda t: torch.vmap(call)(t[None])[0]
    if name == "compile":
        torch.compiler.reset()
        return torch.compile(call, backend="aot_eager", dynamic=False)
    return lambda t: _within(CONTEXTS[name](), call, t)


def _within(context, call, t):
    with context:
        return call(t)


def outcome(call, *args):
    """The dtype and values of a result, or the class of the error. NaN compares equal."""
    try:
        result = to_torch(call(*args))
    except (OverflowError, TypeError, ValueError) as error:
        return next(k for k in (OverflowError, ValueError, TypeError) if isinstance(error, k))
    return str(result.dtype).removeprefix("torch."), repr(result.tolist())


def ray_collate(column, **options):
    return torchferry.ray.Collate(**options)(pa.table({"x": column}))["x"]


def installed(ways):
    return [(name, way) for name, way in ways.items() if HAS_RAY or "Ray" not in name]


# Casts

EDGES = [0, 1, -1, 127, 128, -128, -129, 255, 256, 300, 2**31, -(2**31), 2**53 + 1, 2**63 - 1]
FRACTIONS = [0.5, -0.5, 255.9, -128.9, 2.0**63, 1e39, math.inf, -math.inf, math.nan]
VALUES = {
    "bool": [False, True],
    "uint8": [n for n in EDGES if 0 <= n < 256],
    "int64": EDGES,
    "float32": [*EDGES, *FRACTIONS],
    "float64": [*EDGES, *FRACTIONS],
    "complex128": [0, 1, 1j, 300 + 1j],
}
TARGETS = ["bool", "uint8", "int8", "int32", "int64", "float32", "float64", "complex128"]


def arrays_of(source):
    values = st.lists(st.sampled_from(VALUES[source]), min_size=2, max_size=2)
    return values.map(lambda values: _quietly(np.array(values, object), source))


def _quietly(array, dtype):
    with np.errstate(all="ignore"):
        return array.astype(dtype)


def cast_by_hand(array, target):
    if array.dtype.kind == "c" and target not in ("bool", "complex128"):
        return TypeError
    if np.dtype(target).kind in "iu":
        for value in array.tolist():
            if not math.isfinite(value):
                return ValueError
            if not np.iinfo(target).min <= int(value) <= np.iinfo(target).max:
                return OverflowError
    return target, repr(_quietly(array, target).tolist())


# These take a tensor, so that they can be batched and compiled.
TENSOR_CASTS = {
    "to_torch": lambda t, d: to_torch(t, dtype=d),
    "to_torch by name": lambda t, d: to_torch({"x": t}, dtypes={"x": d})["x"],
    "tensor": lambda t, d: tensor(t, dtype=d),
    "tensor of tensors": lambda t, d: tensor([t[0], t[1]], dtype=d),
    "collate": lambda t, d: collate([{"x": t[0]}, {"x": t[1]}], dtype=d)["x"],
    "an op's argument": lambda t, d: to_torch(identity(t), dtype=d),
}
OTHER_CASTS = {
    "to_numpy of a tensor": lambda a, d: to_numpy(torch.from_numpy(a), dtype=d),
    "to_numpy": lambda a, d: to_numpy(a, dtype=d),
    "to_torch": lambda a, d: to_torch(a, dtype=d),
    "to_torch of a masked array": lambda a, d: to_torch(np.ma.array(a, mask=False), dtype=d),
    "to_torch of swapped bytes": lambda a, d: to_torch(a.astype(a.dtype.newbyteorder()), dtype=d),
    "tensor": lambda a, d: tensor(a, dtype=d),
    "tensor of numbers": lambda a, d: tensor(a.tolist(), dtype=d),
    "tensor of scalars": lambda a, d: tensor(list(a), dtype=d),
    "tensor of a mixture": lambda a, d: tensor([torch.tensor(a[0]), a[1].item()], dtype=d),
    "collate of numbers": lambda a, d: collate(a.tolist(), dtype=d),
    "collate of arrays": lambda a, d: collate([a[:1], a[1:]], dtype=d)[:, 0],
    "an op's argument": lambda a, d: to_torch(identity(a), dtype=d),
    "to_torch of Arrow": lambda a, d: to_torch(pa.array(a), dtype=d),
    "Ray's Collate": lambda a, d: ray_collate(a, dtypes={"x": getattr(torch, d)}),
}


@pytest.mark.parametrize("context", [*CONTEXTS, "vmap"])
@settings(max_examples=120)
@given(array=st.sampled_from(list(VALUES)).flatmap(arrays_of), target=st.sampled_from(TARGETS))
def test_a_cast_has_one_outcome(context, array, target):
    expected = cast_by_hand(array, target)
    for name, cast in TENSOR_CASTS.items():
        call = in_context(context, lambda t, cast=cast: cast(t, target))
        assert outcome(call, torch.from_numpy(array)) == expected, name
    for name, cast in installed(OTHER_CASTS):
        if array.dtype.kind == "c" and ("Arrow" in name or "Ray" in name):
            continue  # Arrow has no complex numbers
        # Under vmap, the array is a constant beside the batch.
        call = in_context(context, lambda _, cast=cast: to_torch(cast(array, target)))
        assert outcome(call, torch.zeros(())) == expected, name


@pytest.mark.parametrize("target", ["float16", "bfloat16"])
@pytest.mark.parametrize("value", [1 + 2**-11 + 2**-40, 1 + 2**-8 + 2**-40, 65520 - 2**-20])
def test_a_double_near_a_tie_is_rounded_as_torch_rounds_it(value, target):
    # Rounding to float32 first makes a tie of these. torch does that, except to float16 on Arm.
    array = np.array([value, -value])
    expected = outcome(torch.from_numpy(array).to, getattr(torch, target))
    for name, cast in TENSOR_CASTS.items():
        assert outcome(cast, torch.from_numpy(array), target) == expected, name
    for name, cast in installed(OTHER_CASTS):
        assert outcome(cast, array, target) == expected, name


@pytest.mark.parametrize("name", TENSOR_CASTS)
@pytest.mark.parametrize(("source", "target"), [("int64", "uint8"), ("float64", "int32")])
def test_a_compiled_cast_has_the_same_outcome(name, source, target):
    cast = TENSOR_CASTS[name]
    call = in_context("compile", lambda t: cast(t, target))

    @settings(max_examples=30)
    @given(arrays_of(source))
    def check(array):
        assert outcome(call, torch.from_numpy(array)) == cast_by_hand(array, target)

    check()


# Missing values and padding

STAND_INS = st.sampled_from([0, 1, -100, 255, 256, 0.5, 2.0, math.nan, -math.inf, 2**40])
HOLDERS = st.sampled_from(["uint8", "int32", "int64", "float32", "float64"])


def holds(dtype, value):
    if np.dtype(dtype).kind == "f":
        return True
    return value % 1 == 0 and np.iinfo(dtype).min <= value <= np.iinfo(dtype).max


def _masked(values):
    return np.ma.array([v or 0 for v in values], mask=[v is None for v in values])


def _with_nan(values):
    return np.array([math.nan if v is None else v for v in values], float)


FILLS = {
    "to_torch of a masked array": lambda v, **o: to_torch(_masked(v), **o),
    "to_torch of Arrow": lambda v, **o: to_torch(pa.array(v, pa.int64()), **o),
    "to_torch of objects": lambda v, **o: to_torch(np.array(v, object), **o),
    "to_torch of NaN": lambda v, **o: to_torch(_with_nan(v), nan_is_missing=True, **o),
    "to_torch of a tensor": lambda v, **o: to_torch(
        torch.from_numpy(_with_nan(v)), nan_is_missing=True, **o
    ),
    "tensor of None": lambda v, **o: tensor(v, **o),
    "tensor of a masked array": lambda v, **o: tensor(_masked(v), **o),
    "tensor of tensors": lambda v, **o: tensor([x and torch.tensor(x) for x in v], **o),
    "tensor of NaN": lambda v, **o: tensor(_with_nan(v).tolist(), nan_is_missing=True, **o),
    "collate of None": lambda v, **o: collate([{"x": x} for x in v], **o)["x"],
    "collate of masked arrays": lambda v, **o: collate([_masked(v)], **o)[0],
    "Ray's Collate": lambda v, dtype, **o: ray_collate(
        pa.array(v, pa.int64()), dtypes={"x": getattr(torch, dtype)}, **o
    ),
}


@pytest.mark.parametrize("context", [*CONTEXTS, "vmap"])
@given(values=st.permutations([3, 7, None, None]), fill_value=st.none() | STAND_INS, dtype=HOLDERS)
def test_a_missing_value_has_one_outcome(context, values, fill_value, dtype):
    expected = ValueError
    if fill_value is not None and holds(dtype, fill_value):
        filled = [fill_value if v is None else v for v in values]
        expected = dtype, repr(np.array(filled, dtype).tolist())
    for name, fill in installed(FILLS):
        call = in_context(context, lambda _, f=fill: f(values, dtype=dtype, fill_value=fill_value))
        assert outcome(call, torch.zeros(())) == expected, name


def _each(make, rows):
    return [make(row) for row in rows]


def _array(row):
    return np.array(row, np.int64)


def _tensor(row):
    return torch.tensor(row, dtype=torch.int64)


def _lists(rows):
    return pa.array(rows, pa.list_(pa.int64()))


PADS = {
    "tensor of lists": lambda rows, **o: tensor(rows, **o),
    "tensor of arrays": lambda rows, **o: tensor(_each(_array, rows), **o),
    "tensor of tensors": lambda rows, **o: tensor(_each(_tensor, rows), **o),
    "tensor of Arrow": lambda rows, **o: tensor(_lists(rows), **o),
    "to_torch of Arrow": lambda rows, **o: to_torch(_lists([[9], *rows])[1:], **o),
    "to_torch of chunks": lambda rows, **o: to_torch(
        pa.chunked_array([_lists(rows[:1]), _lists(rows[1:])]), **o
    ),
    "collate of lists": lambda rows, **o: collate([{"x": row} for row in rows], **o)["x"],
    "collate of arrays": lambda rows, **o: collate(_each(_array, rows), **o),
    "collate of tensors": lambda rows, **o: collate(_each(_tensor, rows), **o),
    "Ray's Collate": lambda rows, dtype, **o: ray_collate(
        _lists(rows), dtypes={"x": getattr(torch, dtype)}, **o
    ),
}


def pad_by_hand(rows, pad, dtype):
    longest = max(map(len, rows))
    width = pad.length or -(-longest // (pad.multiple_of or 1)) * (pad.multiple_of or 1)
    if longest > width or not holds(dtype, pad.value):
        return ValueError
    gaps = [[pad.value] * (width - len(row)) for row in rows]
    padded = [g + r if pad.side == "left" else r + g for g, r in zip(gaps, rows, strict=True)]
    return dtype, repr(np.array(padded, dtype).tolist())


WIDTHS = st.sampled_from([{}, {"multiple_of": 4}, {"length": 2}, {"length": 5}])
PAD = st.builds(
    lambda value, side, width: Pad(value, side=side, **width),
    STAND_INS,
    st.sampled_from(["left", "right"]),
    WIDTHS,
)


@pytest.mark.parametrize("context", [*CONTEXTS, "vmap"])
@given(rows=st.permutations([[1, 2, 3], [4], []]), pad=PAD, dtype=HOLDERS)
def test_padding_has_one_outcome(context, rows, pad, dtype):
    expected = pad_by_hand(rows, pad, dtype)
    for name, build in installed(PADS):
        call = in_context(context, lambda _, build=build: build(rows, dtype=dtype, pad=pad))
        assert outcome(call, torch.zeros(())) == expected, name


@pytest.mark.parametrize("context", ["vmap", "compile"])
@pytest.mark.parametrize("build", [tensor, collate])
@pytest.mark.parametrize(
    "pad", [Pad(9, side="left", multiple_of=4), Pad(-100), Pad(0, length=2)], ids=str
)
def test_padding_of_transformed_tensors_has_the_same_outcome(context, build, pad):
    call = in_context(context, lambda t: build([t[:3], t[3:]], dtype="uint8", pad=pad))
    assert outcome(call, torch.arange(1, 5)) == pad_by_hand([[1, 2, 3], [4]], pad, "uint8")


# Promotion


@pytest.mark.parametrize("context", list(CONTEXTS))
@given(values=st.permutations([0, 1700000001.5, True, np.int32(3)]))
def test_the_order_of_samples_does_not_change_their_dtype(context, values):
    expected = "float64", repr([float(value) for value in values])
    for build in (collate, lambda v: collate([{"x": x} for x in v])["x"], identity):
        assert outcome(in_context(context, build), values) == expected
