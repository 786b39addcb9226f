"""Random tables with options, and the batch that plain Python makes of their rows."""

import itertools

import numpy as np
import pyarrow as pa
import torch

from torchferry import Flat, Pad

WORDS = ["a", "bb", "é", "", "e"]
TYPES = ["int8", "uint8", "int16", "int32", "int64", "uint64", "float32", "float64", "bool"]


def random_case(seed):
    """A table in random chunks, some options, and the batch of all of its rows."""
    rng = np.random.default_rng(seed)
    count = int(rng.integers(2, 12))
    options = {name: {} for name in ("pad", "flat", "dtypes", "categories", "fill_value")}
    columns, expected, siblings, scalars = {}, {}, {}, []
    for name in "abcde"[: rng.integers(1, 6)]:
        kind, dtype = rng.choice(["number", "list", "fixed", "text", "coded"]), rng.choice(TYPES)
        holes, fill = rng.choice([0, 0.3]), int(rng.integers(2))
        options["fill_value"][name] = fill

        def some(make, length, holes=holes, spare=0):
            return [None if k >= spare and rng.random() < holes else make() for k in range(length)]

        def number(dtype=dtype):
            return np.dtype(dtype).type(rng.integers(2 if dtype == "bool" else 100)).item()

        element = pa.type_for_alias(dtype)
        if kind in ("text", "coded"):
            rows = some(lambda: str(rng.choice(WORDS)), count, spare=1)
            columns[name], expected[name] = pa.array(rows), rows
            columns[name] = (
                columns[name].dictionary_encode() if rng.random() < 0.3 else columns[name]
            )
            if kind == "text":
                continue
            listed = options["categories"][name] = WORDS[:0:-1]
            rows, dtype = [listed.index(w) if w in listed else None for w in rows], "int64"
        elif kind == "number":
            rows = some(number, count, spare=1)
            columns[name] = pa.array(rows, element)
        else:
            size = (lambda: 2) if kind == "fixed" else (lambda: rng.integers(4))
            rows = some(lambda size=size, number=number: some(number, size()), count)
            rows[0] = [number(), number()]
            columns[name] = pa.array(rows, pa.list_(element, 2 if kind == "fixed" else -1))
        if rng.random() < 0.3:
            dtype = options["dtypes"][name] = str(rng.choice(["float32", "int64", "float16"]))
        if kind == "list":
            rows = _laid_out(rng, name, rows, fill, options, siblings)
        elif kind == "fixed":
            rows = [_filled(row or [None, None], fill) for row in rows]
        else:
            rows = _filled(rows, fill)
            scalars.append(name)
        expected[name] = torch.from_numpy(np.array(rows, dtype))
    if scalars and rng.random() < 0.5:
        options["stack"] = {"x": scalars}
        expected["x"] = torch.from_numpy(np.stack([expected.pop(n).numpy() for n in scalars], -1))
    chunks = {name: _in_chunks(rng, column) for name, column in columns.items()}
    return pa.table(chunks), {k: v for k, v in options.items() if v}, expected | siblings


def _filled(values, fill):
    return [fill if value is None else value for value in values]


def _laid_out(rng, name, rows, fill, options, siblings):
    rows = [None if row is None else _filled(row, fill) for row in rows]
    if rng.random() < 0.4:
        options["flat"][name] = Flat(offsets=f"{name}o", positions=f"{name}p", owners=f"{name}w")
        lengths = [len(row or ()) for row in rows]
        siblings[f"{name}o"] = torch.tensor([0, *itertools.accumulate(lengths)])
        siblings[f"{name}p"] = torch.tensor([k for n in lengths for k in range(n)])
        siblings[f"{name}w"] = torch.tensor([i for i, n in enumerate(lengths) for _ in range(n)])
        return [value for row in rows for value in row or ()]
    left, step, length = rng.random() < 0.5, int(rng.integers(1, 3)), [None, 2][rng.integers(2)]
    options["pad"][name] = Pad(
        1,
        side="left" if left else "right",
        multiple_of=step,
        length=length,
        truncate=length is not None,
        mask=f"{name}m",
        lengths=f"{name}n",
    )
    rows = [row and row[:length] for row in rows]
    width = length or -(-max(len(row or ()) for row in rows) // step) * step

    def padded(row, value):
        spare = [value] * (width - len(row))
        return spare + row if left else row + spare

    siblings[f"{name}m"] = torch.tensor([padded([True] * len(row or ()), False) for row in rows])
    siblings[f"{name}n"] = torch.tensor([len(row or ()) for row in rows])
    return [[fill] * width if row is None else padded(row, 1) for row in rows]


def _in_chunks(rng, array):
    edges = [0, *sorted(rng.integers(len(array) + 1, size=rng.integers(3))), len(array)]
    return pa.chunked_array([array[a:b] for a, b in itertools.pairwise(edges)])


def plain(batch):
    """Python objects that are equal only if names, order, dtypes, shapes and values all are."""
    return [
        (name, (v.dtype, v.shape, v.tolist()) if isinstance(v, torch.Tensor) else list(v))
        for name, v in batch.items()
    ]
