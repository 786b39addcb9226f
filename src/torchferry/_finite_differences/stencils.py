"""Evaluates a function around a point, and fits the polynomials that estimate its derivatives.

Arrays have a row for each independent problem, and a column for each output element.
"""

import dataclasses
import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from torchferry._finite_differences.step_search import Array, Probe

Function = Callable[[Sequence[Array]], list[Array]]

# Nodes are multiples of 1/16 of the step, so that the moved inputs are exact. Uneven spacing keeps
# a periodic function from looking constant.
_GRID = 16
_CENTRAL = (-16, -11, -5, 0, 5, 11, 16)
_ONE_SIDED = (0, 2, 5, 8, 11, 14, 16)
_MAX_RETRIES = 64  # calls spent on finding the rows for which the function raises
_EPS = float(np.finfo(float).eps)


@dataclasses.dataclass(eq=False)
class Axis:
    """A line through the point. Its distances are columns, with an entry for each row."""

    moves: list[tuple[int, slice, Array]]  # an input, some of its elements, and their velocities
    size: Array  # the distance that changes an element by its own size
    unit: Array  # the same, with elements smaller than 1 taken as 1
    resolution: Array  # the least distance that moves every element
    weight: Array  # the length of the direction that this axis stands for

    def representable(self, step: Array) -> Array:
        grid = _GRID * self.resolution
        return np.where(step > 0, np.maximum(step - np.fmod(step, grid), grid), 0)


class Neighbourhood:
    """A function near one point, with its outputs flattened into a matrix."""

    def __init__(self, function: Function, arrays: Sequence[Array], loop: int) -> None:
        self.function, self.loop = function, loop
        try:
            self.arrays = [_widened(array) for array in arrays]
            outputs = function(self.arrays)
        except Exception:  # Compiled code may take single precision only.
            if all(array.dtype == _widened(array).dtype for array in arrays):
                raise
            self.arrays = list(arrays)
            outputs = function(self.arrays)
        self.shapes = [output.shape for output in outputs]
        self.dtypes = [output.dtype for output in outputs]
        self.rows = math.prod(self.shapes[0][:loop])
        self.widths = [math.prod(shape[loop:]) for shape in self.shapes]
        self.centre = self._flatten(outputs)
        self.failure: Exception | None = None

    def _flatten(self, outputs: list[Array]) -> Array:
        # The result is a copy, since the function may return the same buffer every time.
        columns = [
            output.reshape(self.rows, width)
            if dtype.kind not in "biu"
            else np.zeros((self.rows, width))
            for output, width, dtype in zip(outputs, self.widths, self.dtypes, strict=True)
        ]
        is_complex = any(column.dtype.kind == "c" for column in columns)
        return np.concatenate(columns, 1, dtype=complex if is_complex else float)

    def unflatten(self, matrix: Array, trailing: tuple[int, ...]) -> list[Array]:
        """An array for each output, from a matrix that has one more dimension for `trailing`."""
        parts = np.split(matrix, np.cumsum(self.widths)[:-1], 1)
        return [
            (part if dtype.kind == "c" else part.real).reshape(shape + trailing)
            for part, shape, dtype in zip(parts, self.shapes, self.dtypes, strict=True)
        ]

    def output_name(self, row: int, column: int) -> str:
        """An element of the matrix, such as ``output[2, 0]``."""
        index = int(np.searchsorted(np.cumsum(self.widths), column, "right"))
        place = row * self.widths[index] + column - sum(self.widths[:index])
        name = "output" if len(self.shapes) == 1 else f"output {index}"
        return name + _subscript(place, self.shapes[index])

    def axis_name(self, row: int, axis: Axis) -> str:
        """The element that `axis` moves, such as ``input[3]``."""
        index, elements, _ = axis.moves[0]
        if elements.start is None:
            return "the tangent"
        place = row * self.elements(index).shape[1] + elements.start
        name = "input" if len(self.arrays) == 1 else f"input {index}"
        return name + _subscript(place, self.arrays[index].shape)

    def elements(self, index: int) -> Array:
        return self.arrays[index].reshape(self.rows, -1)

    def repeat(self) -> Array:
        return self._flatten(self.function(self.arrays))

    def at(self, offsets: Sequence[tuple[Axis, Array]]) -> Array:
        """The values at a distance along each axis. NaN in the rows where the function raises."""
        moving = np.flatnonzero(sum(distance != 0 for _, distance in offsets))
        if not moving.size:
            return self.centre
        try:
            return self._evaluate(offsets)
        except Exception as error:
            self.failure = error
        # One row can make the call fail for all. Halving the set of moved rows finds it.
        values = self.centre.copy()
        values[moving] = np.nan
        groups = np.array_split(moving, 2) if moving.size > 1 else []
        for rows in itertools.islice(groups, _MAX_RETRIES):
            chosen = np.zeros((self.rows, 1))
            chosen[rows] = 1
            try:
                values[rows] = self._evaluate([(axis, d * chosen) for axis, d in offsets])[rows]
            except Exception:
                groups += np.array_split(rows, 2) if rows.size > 1 else []
        return values

    def _evaluate(self, offsets: Sequence[tuple[Axis, Array]]) -> Array:
        moved: dict[int, Array] = {}
        for axis, distance in offsets:
            for index, elements, velocity in axis.moves:
                if index not in moved:
                    moved[index] = self.elements(index).copy()
                moved[index][:, elements] += distance * velocity
        arrays = list(self.arrays)
        for index, array in moved.items():
            array.setflags(write=False)
            arrays[index] = array.reshape(arrays[index].shape)
        return self._flatten(self.function(arrays))


def _subscript(place: int, shape: tuple[int, ...]) -> str:
    return str([int(i) for i in np.unravel_index(place, shape)]) if shape else ""


def _widened(array: Array) -> Array:
    if array.dtype.kind in "fc":
        array = array.astype(np.promote_types(array.dtype, np.float64), "C")
        array.setflags(write=False)
    return array


class Line:
    """Probes for the first or second derivative along one axis."""

    def __init__(self, near: Neighbourhood, axis: Axis, precision: Array, noise: Array) -> None:
        self.near, self.axis, self.precision, self.noise = near, axis, precision, noise
        self._values: dict[tuple[bytes, bytes], Array] = {}
        # A feature far narrower than the step can leave every node unchanged, but not this point.
        # It lies halfway, in digits, between the size and the resolution. At zero it is below
        # any scale of physics.
        self.close = np.where(axis.size > 0, np.sqrt(axis.size) * np.sqrt(axis.resolution), 1e-22)
        self._close_changes: dict[bytes, Array] = {}

    def probe(self, order: int, side: Array | None, step: Array) -> Probe:
        """`side` is a column of signs for one-sided differences, or None for central ones."""
        step = self.axis.representable(step)
        nodes, signed = (_CENTRAL, step) if side is None else (_ONE_SIDED, step * side)
        key = signed.tobytes(), bytes(side is None)
        if key not in self._values:
            distances = [signed * (node / _GRID) for node in nodes]
            self._values[key] = np.stack([self.near.at([(self.axis, d)]) for d in distances])
        values = self._values[key]
        magnitude = abs(values).max(0)
        rounding = np.maximum(self.precision * magnitude, self.noise)
        to_orthogonal, to_powers = _basis(nodes, tuple(range(len(nodes))))
        terms = _combine(to_orthogonal, values - self.near.centre)
        sizes = abs(terms)
        residual = np.maximum(sizes[-1], sizes[-2])

        close = self.close if side is None else self.close * side
        if close.tobytes() not in self._close_changes:
            change = self.near.at([(self.axis, close)]) - self.near.centre
            self._close_changes[close.tobytes()] = change
        change = self._close_changes[close.tobytes()]
        far = step > self.axis.unit
        if far.any():
            # Values that are rounded coarsely can lie on a line by chance. One more point shows it.
            close = np.where(far, signed * 1e-5, close)
            change = np.where(far, self.near.at([(self.axis, close)]) - self.near.centre, change)
        ratio = close / signed
        slope, bend = _combine(to_powers[1:3], terms)
        missed = abs(change - (slope + bend * ratio) * ratio) / 2
        residual = np.where((abs(ratio) < 1e-3) & (missed > residual), missed, residual)
        explained = np.maximum(rounding * abs(ratio), self.precision * abs(self.near.centre))
        # A miss counts if it reaches the digits of single precision, and is far above rounding.
        missed = np.where(
            (change != 0) & (missed > 1e-7 * abs(change) + 100 * explained), missed, 0
        )

        weights = math.factorial(order) * to_powers[order]
        value, gain = _estimate(weights[order:], terms[order:], rounding, [signed] * order)
        value = np.where(abs(value) <= _EPS * magnitude * gain, 0, value)
        curvature = sizes[2:].max(0)
        spread = np.maximum(sizes[1], curvature)
        signal = spread if order == 1 else curvature
        return _probe(
            step, value, gain, residual, rounding, magnitude, spread, curvature, signal, missed
        )


def mixed_probe(
    near: Neighbourhood,
    axes: Sequence[Axis],
    steps: dict[Axis, Array],
    sides: dict[Axis, Array],
    precision: Array,
    noise: Array,
    scale: Array,
) -> Probe:
    """A probe for the derivative along all of `axes`, which may repeat. `scale` is its step.

    A side is 0 for a central difference, and otherwise the sign of a one-sided one.
    """
    order, counts = len(axes), Counter(axes)
    steps = {axis: axis.representable(step) for axis, step in steps.items()}
    nodes: tuple[int, ...]
    nodes, powers = _CENTRAL[-3:], range(order, order + 6, 2)
    if any(side.any() for side in sides.values()):
        nodes, powers = _ONE_SIDED[-5:], range(order, order + 5)
    differences = np.zeros((len(nodes), *near.centre.shape), near.centre.dtype)
    magnitude = abs(near.centre)
    for corner in itertools.product(*(range(count + 1) for count in counts.values())):
        weight, offsets = 2.0**-order, []
        for (axis, count), back in zip(counts.items(), corner, strict=True):
            weight *= (-1) ** back * math.comb(count, back)
            offsets.append((axis, steps[axis] * (count - 2 * back + count * sides[axis])))
        for difference, node in zip(differences, nodes, strict=True):
            values = near.at([(axis, offset * (node / _GRID)) for axis, offset in offsets])
            difference += weight * (values - near.centre)
            magnitude = np.maximum(magnitude, abs(values))
    rounding = np.maximum(precision * magnitude, noise)
    to_orthogonal, to_powers = _basis(nodes, tuple(powers))
    terms = _combine(to_orthogonal, differences)
    value, gain = _estimate(to_powers[0], terms, rounding, [steps[axis] for axis in axes])
    signal = abs(terms).max(0)
    # Rounding divided by several short steps would be a large number where the answer is zero.
    value = np.where(signal <= 2 * _EPS * magnitude, 0, value)
    return _probe(
        scale, value, gain, abs(terms[-1]), rounding, magnitude, signal, signal, signal, signal * 0
    )


@functools.cache
def _basis(nodes: tuple[int, ...], powers: tuple[int, ...]) -> tuple[Array, Array]:
    """Matrices from values to orthonormal polynomials, and from those to `powers`."""
    q, r = np.linalg.qr((np.array(nodes)[:, None] / _GRID) ** np.array(powers))
    return q.T, np.linalg.inv(r)


def _combine(matrix: Array, stack: Array) -> Array:
    return np.asarray(matrix @ stack.reshape(len(stack), -1)).reshape(-1, *stack.shape[1:])


def _estimate(
    weights: Array, terms: Array, rounding: Array, steps: Sequence[Array]
) -> tuple[Array, Array]:
    """The derivative and its gain, without the highest terms where those are only noise."""
    kept = np.logical_or.accumulate((abs(terms) > rounding)[::-1])[::-1]
    kept[0] = True
    value = _combine(weights, terms * kept)[0]
    gain = np.asarray(np.linalg.norm(weights))
    for step in steps:  # one at a time, because their product can overflow
        value, gain = value / step, gain / abs(step)
    return value, gain


def _probe(step: Array, value: Array, gain: Array, residual: Array, *sizes: Array) -> Probe:
    inside = np.isfinite(residual)
    if not inside.all():
        value, residual = np.where(inside, value, np.nan), np.where(inside, residual, np.inf)
        sizes = tuple(np.where(inside, size, 0) for size in sizes)
    return Probe(step, value, gain, residual, *sizes)
