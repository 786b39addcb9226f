"""Turns bytes into an input for the C core, and compares the core with its Python twin."""

import collections
import contextlib
import functools
import gc
import math
import operator
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import torchferry
from tests.building.strategies import (
    LAYOUTS,
    NUMPY_DTYPES,
    TORCH_DTYPES,
    assert_identical,
    collate_twin,
    map_leaves_twin,
    outcome,
    twin,
)
from torchferry import Flat, Pad, _tree
from torchferry._convert import to_numpy, to_torch
from torchferry._errors import Refusal
from torchferry._native import core as native
from torchferry._rules.layout import flattening
from torchferry._rules.options import parse
from torchferry.data import Rows

Pair = collections.namedtuple("Pair", "left right")
BITS = (7, 8, 15, 16, 30, 31, 32, 53, 63, 64)
EDGES = [sign * 2**bits + step for sign in (1, -1) for bits in BITS for step in (-1, 0, 1)]
FLOATS = [0.5, -0.0, -0.9, 255.9, 65519.9, 1e-8, 1e39, math.inf, math.nan, *map(float, EDGES)]
PADS = [None, None, 0, 1, -100, 0.5, math.nan, 1j, 2**63, True]
MODES = ["1", "L", "P", "LA", "RGB", "RGBA", "CMYK", "YCbCr", "HSV", "LAB", "I", "F", "I;16"]


def with_storage_of(count):
    """A change that leaves a tensor `count` bytes of storage."""

    def change(tensor):
        tensor = tensor.clone()
        tensor.untyped_storage().resize_(count)
        return tensor

    return change


TENSOR_FORMS = [
    *[lambda t: t] * 6,
    lambda t: t.transpose(0, -1).contiguous().transpose(0, -1),
    lambda t: torch.stack([t, t], -1)[..., 1],
    lambda t: t[:1].expand(t.shape) if t.ndim else t,
    lambda t: t.bfloat16() if t.is_floating_point() else t,
    lambda t: t.requires_grad_(t.is_floating_point()),
    lambda t: torch.nn.Parameter(t, requires_grad=False),
    lambda t: t.conj(),
    lambda t: t.conj().imag if t.is_complex() else t,
    lambda t: torch._lazy_clone(t.clone()),
    with_storage_of(0),
    with_storage_of(3),
]


class Maker:
    """Draws objects from bytes. It may repeat any container, finished or not."""

    def __init__(self, data):
        self.bytes = iter(data)
        self.containers = []

    def below(self, limit):
        return next(self.bytes, 0) % limit

    def choice(self, options):
        return options[self.below(len(options))]

    def array(self, shape):
        dtype = self.choice(NUMPY_DTYPES)
        size = math.prod(shape) * dtype.itemsize
        seed = bytes(self.below(2 if dtype.kind == "b" else 256) for _ in range(self.below(5)))
        array = np.frombuffer((seed * size + bytes(size))[:size], dtype).reshape(shape).copy()
        return self.choice(LAYOUTS)(array)

    def tensor(self, shape):
        return self.choice(TENSOR_FORMS)(torchferry.tensor(self.array(shape)))

    def dtype(self):
        """A value of dtype=, in any of its spellings."""

        def one():
            if self.below(2):
                return self.choice(TORCH_DTYPES)
            dtype = self.choice(NUMPY_DTYPES)
            return self.choice([dtype, dtype.name, dtype.type, float, int])

        form = self.below(4)
        return None if form < 2 else one() if form == 2 else {one(): one() for _ in range(6)}

    def pad(self, mask=None, lengths=None):
        value = self.choice(PADS)
        if value is None or self.below(2):
            return value
        width = self.choice([{}, {"multiple_of": 1 + self.below(4)}, {"length": self.below(6)}])
        if "length" in width:
            width["truncate"] = self.below(2) == 1
        width["axis"] = self.choice([None, None, 0, 1, -1, (0,), (-1, 0)])
        names = {"mask": self.choice([None, mask]), "lengths": self.choice([None, lengths])}
        return Pad(value, side=self.choice(["left", "right"]), **width, **names)

    def number(self):
        return self.choice(
            [
                lambda: self.below(256) - 3,
                lambda: self.choice(FLOATS),
                lambda: self.below(2) == 1,
                lambda: self.choice(EDGES),
                lambda: complex(self.choice(FLOATS), self.below(2)),
                lambda: self.array(())[()],
            ]
        )()

    def data(self, shape):
        """Mostly of `shape`. Now and then a part is shorter, repeated or of the wrong sort."""
        twist = self.below(32)
        if twist == 31:
            return self.choice([None, "text", {}, torch.ones(shape), *self.containers])
        if twist in (29, 30):
            return self.data(
                [self.below(4) for _ in range(self.below(3) if twist == 29 else len(shape))]
            )
        if twist > 22:
            return self.array(shape)
        if twist < 5:
            return self.tensor(shape)
        if not shape:
            return self.number()
        row = []
        self.containers.append(row)
        row.extend([self.data(shape[1:]) for _ in range(shape[0])])
        return tuple(row) if twist > 18 else row

    def shape(self):
        return [self.below(5) for _ in range(self.below(4))]

    def samples(self, count, depth=0):
        """Structures that are mostly alike."""
        kind = self.below(5) if depth < 3 else 0
        if kind == 0:
            shape = self.shape()[:2]
            return [self.data(shape) for _ in range(count)]
        fields = [self.samples(count, depth + 1) for _ in range(2)]
        rows = list(zip(*fields, strict=True))
        if kind > 2:
            return [Pair(*row) if kind == 3 else row for row in rows]
        keys = [("a", "b")] * 5 + [("b", "a"), ("a", "c"), ("a", 1), ("a", "a"), ("ab"[:1], "bb")]
        return [dict(zip(self.choice(keys), row, strict=True)) for row in rows]


def check_tensor(maker):
    dtype, pad = maker.dtype(), maker.pad()
    jagged = pad is None and maker.below(3) == 0
    data = [maker.data(maker.shape()) for _ in range(1 + maker.below(2))]
    layout = torch.jagged if jagged else torch.strided
    results = [
        outcome(torchferry.tensor, data, dtype=dtype, pad=pad, layout=layout),
        outcome(twin, data, dtype=dtype, pad=pad, jagged=jagged),
    ]
    assert_identical(
        *((r.values(), r.offsets()) if getattr(r, "is_nested", False) else r for r in results)
    )


def check_collate(maker):
    options = {"pad": maker.pad(), "dtype": maker.dtype(), "dtypes": None}
    samples = maker.samples(1 + maker.below(3))
    assert_identical(*(outcome(f, samples, **options) for f in (torchferry.collate, collate_twin)))


def check_padded_field(maker):
    options = {"pad": {"ids": maker.pad("mask", "n") or 0}, "dtype": maker.dtype(), "dtypes": None}
    inner = maker.shape()[:1]
    samples = [{"ids": maker.data([maker.below(5), *inner])} for _ in range(1 + maker.below(4))]
    assert_identical(*(outcome(f, samples, **options) for f in (torchferry.collate, collate_twin)))


def check_flat_field(maker):
    shape, axis = [maker.below(4) for _ in range(1 + maker.below(3))], maker.below(5) - 2
    like = maker.array(shape)

    def row():
        own = [maker.below(4) if d == axis % len(shape) else n for d, n in enumerate(shape)]
        if maker.below(4) == 3:
            return maker.data(own)
        array = np.resize(like, own).astype(like.dtype.newbyteorder("="))
        if maker.below(2):
            return maker.choice(LAYOUTS)(array)
        return maker.choice(TENSOR_FORMS)(torchferry.tensor(array))

    samples = [{"x": row()} for _ in range(1 + maker.below(4))]
    flat = Flat(axis=axis, offsets="o", lengths="n", positions="p", owners="w")
    options = {"flat": {"x": flat}, "dtype": maker.dtype(), "dtypes": None}
    assert_identical(*(outcome(f, samples, **options) for f in (torchferry.collate, collate_twin)))


def check_flat_indices(maker):
    """The core's indices and shifts are those of the tensor code, or it declines."""
    count, axis = maker.below(5), maker.below(3)
    lengths, steps = (
        maker.choice(LAYOUTS)(
            np.array([maker.below(5) - (maker.below(16) == 15) for _ in range(n)], np.int64)
        )
        for n in (count, count + (maker.below(16) == 15))
    )
    own, others = (torch.tensor(x.tolist(), dtype=torch.int64) for x in (lengths, steps))
    total = max(int(own.sum()), 0)
    for number, kind in enumerate(flattening.KINDS):
        if (made := native.index_rows(lengths, number)) is not None:
            assert_identical(made, flattening.index(kind, own, total))
    shape = [total if d == axis and maker.below(16) < 15 else maker.below(3) for d in range(3)]
    values = maker.choice(TENSOR_FORMS)(torch.arange(math.prod(shape)).view(shape))
    if (made := native.shift_rows(values, axis, lengths, steps)) is not None:
        field = flattening.Flattened(values, own, Flat(), axis)
        assert_identical(made, flattening.shifted(field, others))


def check_conversion(maker):
    function, python = maker.choice(
        [(torchferry.to_numpy, to_numpy), (torchferry.to_torch, to_torch)]
    )
    options = {"dtype": maker.dtype(), "copy": maker.choice([None, None, True])}
    make = [maker.array, maker.tensor, lambda shape: {"a": maker.data(shape)}]
    x = maker.choice(make)(maker.shape())

    def without_core():
        try:
            return python.structure(x, parse(function.__name__, options))
        except Refusal as refusal:
            raise refusal.error(function.__name__, "x") from None

    def compare(ours, theirs, given):
        if isinstance(given, (dict, list, tuple)) and not isinstance(ours, type):
            for key in given if isinstance(given, dict) else range(len(given)):
                compare(ours[key], theirs[key], given[key])
        elif isinstance(ours, np.ndarray):
            assert (ours.dtype, ours.flags.writeable) == (theirs.dtype, theirs.flags.writeable)
            assert_identical((ours.shape, ours.tolist()), (theirs.shape, theirs.tolist()))
        else:
            assert_identical(ours, theirs)

    compare(outcome(function, x, **options), outcome(without_core), x)


def check_pad_rows(maker):
    inner, count, width = maker.shape()[:2], maker.below(5), maker.below(5)
    flat = maker.array([maker.below(12), *inner])
    out = np.zeros((count, width, *inner), flat.dtype)
    lengths = np.array([maker.below(width + 2) - 1 for _ in range(count)], np.int64)
    try:
        is_done = native.pad_rows(out, flat, lengths, np.ones((), out.dtype))
    except ValueError:
        assert lengths.clip(0).sum() > len(flat)
        return
    expected = np.ones_like(out)
    if is_done:
        expected[np.arange(width) < lengths[:, None]] = np.asarray(flat)[: lengths.clip(0).sum()]
        assert repr(out.tolist()) == repr(expected.tolist())


def check_plan(maker):
    """Rows of joined chunks give the batch of their dicts."""
    inner, is_ragged = maker.shape()[:2], maker.below(2)
    dtype = maker.choice(["bool", "uint8", "int16", "int64", "uint64", "float32", "float64"])

    def column(count):
        if is_ragged:
            lists = [[maker.below(300) for _ in range(maker.below(4))] for _ in range(count)]
            return [[0], *(None if maker.below(8) == 0 else row for row in lists)]
        values = np.arange(math.prod([count + 1, *inner])).reshape(count + 1, *inner) * 37
        return values.astype(dtype)[:: maker.choice([1, -1, 2])]

    parts = [Rows({"x": column(maker.below(4))}) for _ in range(1 + maker.below(3))]
    rows = functools.reduce(operator.add, parts)
    indices = [maker.below(len(rows)) for _ in range(1 + maker.below(30))]
    pad = torchferry.Pad(
        1, side=maker.choice(["left", "right"]), length=maker.choice([None, 2, 5]), mask="mask"
    )
    layout = maker.choice([{}, {"pad": pad}, {"flat": torchferry.Flat(positions="p", owners="o")}])
    options = {"dtype": maker.choice([dtype, "int8", "float16"]), "fill_value": {"x": 1}, **layout}
    dicts = [rows[index] for index in indices]
    ours, theirs = (outcome(torchferry.collate, s, **options) for s in (rows[indices], dicts))
    if any(row["x"] is not None for row in dicts):
        assert repr(ours) == repr(theirs)


def check_image(maker):
    mode, size = maker.choice(MODES), (maker.below(12), maker.below(4))
    pixels = bytes(maker.below(256) for _ in range(len(Image.new(mode, size).tobytes())))
    image = Image.frombytes(mode, size, pixels)
    ours = torchferry.to_numpy(image)
    assert ours.size == 0 or repr(ours.tolist()) == repr(np.array(image).tolist())


def check_walker(maker):
    tree = maker.samples(1 + maker.below(3))

    def convert(leaf):
        if isinstance(leaf, np.float16):
            raise Refusal(TypeError, "is refused.")
        return id(leaf)

    results = []
    for walk in (_tree.map_leaves, map_leaves_twin):
        try:
            results.append(repr(walk(convert, tree)))
        except Refusal as refusal:
            results.append(str(refusal.error("walk", "tree")))
    assert results[0] == results[1]
    copied = outcome(torchferry.to_torch, tree, copy=True)
    if not isinstance(copied, type):
        there = torchferry.to_numpy(torchferry.to_torch(tree))
        assert_identical(
            torchferry.to_torch(there), torchferry.to_torch(torchferry.to_numpy(copied))
        )


def resize_storage(tensor, count):
    storage = tensor.untyped_storage()
    if storage.resizable() and not storage.is_shared():  # torch 2.13 crashes on a shared one
        storage.data_ptr()  # and it breaks a lazy clone that has no memory of its own yet
        storage.resize_(count)


MOVES = [
    lambda t: t.share_memory_(),
    lambda t: resize_storage(t, 1 << 12),
    lambda t: resize_storage(t, 0),
    lambda t: t.set_(),
    lambda t: None,
]


def check_holds(maker):
    """Arrays keep their values while tensors move and die in any order."""
    tensors = [maker.tensor(maker.shape()).detach() for _ in range(2)]
    kept = []
    for _ in range(maker.below(8)):
        tensor = maker.choice(tensors)
        with maker.choice([contextlib.nullcontext(), torch.device("cpu")]):  # the core, or Python
            array = outcome(torchferry.to_numpy, tensor)
        if not isinstance(array, type):
            kept.append((array, array.tobytes()))
            tensors.append(maker.choice([torchferry.to_torch(array), tensor.detach()]))
        maker.choice(MOVES)(tensor)
        victims = maker.choice([tensors, kept])
        if len(victims) > 1:
            del victims[maker.below(len(victims))]
    del tensors
    assert all(array.tobytes() == content for array, content in kept)


def check_leases(maker):
    """Tensors on parts of a file keep their values when it is truncated."""
    values = np.arange(1 + 997 * maker.below(9), dtype=np.int32)
    with tempfile.TemporaryDirectory() as folder:
        path, kept = Path(folder, "values"), []
        for _ in range(1 + maker.below(3)):
            path.write_bytes(values.tobytes())
            for _ in range(maker.below(4)):
                part = slice(31 * maker.below(256) % len(values), None, 1 + maker.below(3))
                source = np.memmap(path, np.int32, maker.choice("rc"))[part]
                tensor, expected = torchferry.to_torch(source, copy=False), values[part].copy()
                if maker.below(2):
                    tensor[-1] = expected[-1] = -1
                kept.append((tensor, expected))
                if maker.below(3) == 0:
                    del kept[maker.below(len(kept))]
        path.write_bytes(b"")
        assert all(np.array_equal(torchferry.to_numpy(t), expected) for t, expected in kept)


def check_write_hook(maker):
    """A write to a tensor on read-only memory reaches neither its source nor an earlier array."""
    source = np.frombuffer(bytes(range(256)) * (1 + maker.below(4)), maker.choice(["u1", "i4"]))
    part = source[maker.below(32) :: 1 + maker.below(3)]
    content, tensor = source.tobytes(), outcome(torchferry.to_torch, part, copy=False)
    if isinstance(tensor, type):  # This torch has no place for the hook.
        return
    kept = []
    for _ in range(maker.below(4)):
        array = torchferry.to_numpy(tensor)
        maker.choice([*MOVES[:3], torch.Tensor.numpy, lambda t: None])(tensor)
        kept.append(array)
    assert all(np.array_equal(array, part) for array in kept)
    assert not tensor.zero_().any() and source.tobytes() == content


def check_referents(maker):
    """The core lists what the collector sees, and notices when a container changes."""
    holders = (maker.samples(1 + maker.below(3)), {"a": maker.number()}, Pair(1, maker.number()))
    before = native.referents(holders)
    assert {*map(id, gc.get_referents(*holders))} <= {*map(id, before)}
    assert native.has_referents(holders, before)
    assert not native.has_referents(holders, before[: maker.below(len(before))])
    maker.choice([holders[0].clear, holders[1].clear, lambda: holders[0].append(None)])()
    assert not native.has_referents(holders, before)


CHECKS = [check_tensor, check_collate, check_padded_field, check_conversion] * 3
CHECKS += [check_walker, check_walker, check_pad_rows, check_plan, check_image, check_holds]
CHECKS += [check_referents]
CHECKS += [check_flat_field, check_flat_field, check_flat_indices]
CHECKS += [check_leases, check_write_hook] * (sys.platform == "linux")


def check(data):
    """Raises AssertionError if the core and its twin disagree on the case that `data` encodes."""
    maker = Maker(data)
    maker.choice(CHECKS)(maker)
