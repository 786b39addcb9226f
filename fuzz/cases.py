"""Turns bytes into an input for the C core, and compares the core with its Python twin."""

import collections
import math

import numpy as np
import torch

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
from torchferry import _tree
from torchferry._errors import Refusal

Pair = collections.namedtuple("Pair", "left right")
BITS = (7, 8, 15, 16, 30, 31, 32, 53, 63, 64)
EDGES = [sign * 2**bits + step for sign in (1, -1) for bits in BITS for step in (-1, 0, 1)]
FLOATS = [0.5, -0.0, -0.9, 255.9, 65519.9, 1e-8, 1e39, math.inf, math.nan, *map(float, EDGES)]
PADS = [None, None, 0, 1, -100, 0.5, math.nan, 1j, 2**63, True]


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
    dtype, pad = maker.choice([None] * 8 + TORCH_DTYPES), maker.choice(PADS)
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
    pad = maker.choice(PADS)
    samples = maker.samples(1 + maker.below(3))
    assert_identical(*(outcome(f, samples, pad=pad) for f in (torchferry.collate, collate_twin)))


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
    there = outcome(torchferry.to_torch, tree)
    if not isinstance(there, type):
        copied = torchferry.to_torch(tree, copy=True)
        assert_identical(there, copied)
        assert_identical(torchferry.to_torch(torchferry.to_numpy(there)), copied)


def check(data):
    """Raises AssertionError if the core and its twin disagree on the case that `data` encodes."""
    maker = Maker(data)
    maker.choice([check_tensor, check_tensor, check_collate, check_walker])(maker)
