"""The plan of a batch: made once from the columns' forms and the options, and run for each batch.

One call of the C core gathers every field that it serves. Any other field is made by its column.
If the core declines a batch, as for a missing value with no fill, all fields are made that way,
and collate's own code gives the result or the error.
"""

import copy
import functools
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from torchferry._build import batches
from torchferry._build.eager import EAGER
from torchferry._containers import Node, open_node
from torchferry._convert import records
from torchferry._errors import Refusal
from torchferry._memory.batches import hand_over
from torchferry._memory.system import room
from torchferry._native import core as native
from torchferry._rules import dtypes
from torchferry._rules.layout import flattening, padding, stacking
from torchferry._rules.options import Options
from torchferry.data._table import fields, lent
from torchferry.data._table.chunks import Chunk, ChunkedColumn, Field, NumberColumn, Source
from torchferry.data._table.columns import Column, Fields, Path, leaves, map_columns, values_of

# Stacks are copied once this part of the rows has been gathered, which has then cost about as much.
_COPY_AFTER = 64
# A copy of less than this is made without asking how much memory is free.
_SMALL_BYTES = 256 << 20
# Beside lent columns of more than this times their size, stacks are too small a part of a batch to
# be worth a copy of all.
_MOST_BESIDE_STACKS = 8


class _Call(NamedTuple):
    """One batch in the making."""

    columns: Fields
    rows: np.ndarray
    outputs: list[Any]
    empty: Any


_Maker: TypeAlias = Callable[[_Call], Any]
# The number of an output of the C core, or a function that makes a field.
_Step: TypeAlias = int | _Maker


class _Names(tuple[Hashable, ...]):
    """The step of a dict whose fields are the first outputs of the C core, in order."""

    def __call__(self, call: _Call) -> dict[Hashable, Any]:
        return dict(zip(self, call.outputs, strict=False))


class _Gathered(NamedTuple):
    """A field of the C core without its chunks, and where each of its sources finds them."""

    field: Field
    sources: list[tuple[Path, Options]]


class Plan:
    """How `options` make batches of `columns`. It raises Refusal, as `run` does.

    `may_copy` says that rows come in random order, from memory that is this process's own.
    """

    def __init__(
        self, columns: Fields, options: Options, *, check_names: bool = True, may_copy: bool = False
    ) -> None:
        self._may_copy = may_copy
        self._options = options
        self._check_names = check_names
        planner = _Planner(columns, uses_core=True)
        self._root = planner.step((), options)
        self._gathered = planner.gathered
        self._form = _form_of(columns)
        self._bind(columns, planner.stored)

    def on(self, columns: Fields) -> "Plan":
        """The plan for other columns, such as the next rows of a file. It is quick if alike."""
        if _form_of(columns) == self._form and not EAGER.collate_functions():
            plan = copy.copy(self)
            if plan._bind(columns, {}):
                return plan
        return Plan(columns, self._options, check_names=self._check_names, may_copy=self._may_copy)

    def _bind(self, columns: Fields, stored: dict[Path, Column]) -> bool:
        bound: list[Field] = []
        self._stacks: list[int] = []
        self._frozen: Plan | None = None
        coded: list[Any] = []
        for field, places in self._gathered:
            found = [stored.get(path) or _stored(columns, path, own) for path, own in places]
            chunked = [column for column in found if isinstance(column, ChunkedColumn)]
            if len(chunked) < len(found):
                return False
            pairs = zip(chunked, field.sources, strict=True)
            sources = tuple([Source(column.chunks, *source[1:]) for column, source in pairs])
            coded += [_at(columns, path) for path, own in places if own.vocabulary is not None]
            if self._may_copy and len(chunked) > 1 and all(c.encode for c in chunked):
                self._stacks.append(len(bound))
            bound.append(Field(field.layout, field.dtype, sources, *field[3:]))
        self._rows_until_copy: int | None = None
        if self._stacks:
            self._length = next(leaves(columns))[1].length
            self._rows_until_copy = self._length // _COPY_AFTER
        coded = [c for c in coded if c.is_lent and isinstance(c, NumberColumn)]
        self._witness = lent.Witness(coded) if coded else None
        self._columns, self._fields, self._native = columns, bound, native.plan(tuple(bound))
        return True

    def copy_stacks(self) -> None:
        """Make each stack once, if that is allowed. A row then takes one read for all columns."""
        if self._rows_until_copy is not None:
            self._rows_until_copy = None
            if any(_at(self._columns, path).is_lent for path in self._stacked()):
                self._frozen = self._frozen_plan()
            else:
                self._copy_stacks()

    def _stacked(self) -> set[Path]:
        return {path for number in self._stacks for path, _ in self._gathered[number].sources}

    def _copy_stacks(self) -> bool:
        """Whether all were copied."""
        bound, count = list(self._fields), 0
        for number in self._stacks:
            field = bound[number]
            if not _has_room(_size_of(field)):
                continue
            # The core declines if any row has a mistake, which only that row's batch is to raise.
            rows = np.arange(self._length, dtype=np.int64)
            if (made := native.take(native.plan((field,)), rows, torch.empty)) is not None:
                whole = Source((Chunk(dtypes.view_as_array(made[0])),))
                bound[number], count = Field("dense", field.dtype, (whole,)), count + 1
        self._native = native.plan(tuple(bound))
        return count == len(self._stacks)

    def _frozen_plan(self) -> "Plan | None":
        """A plan with its own stacks, and its own copies of the other lent columns."""
        columns, stacked = map_columns(lent.settled, self._columns), self._stacked()
        paths = [p for p, c in leaves(self._columns) if c.is_lent and p not in stacked]
        rest = [_at(columns, path) for path in paths]
        size = lent.size_of_copies(rest)
        most = _MOST_BESIDE_STACKS * sum(_size_of(self._fields[number]) for number in self._stacks)
        if size is None or size > most or not _has_room(size):
            return None
        for column in rest:
            lent.copy_values(column)
        plan = copy.copy(self)
        return plan if plan._bind(columns, {}) and plan._copy_stacks() else None

    @functools.cached_property
    def _by_columns(self) -> _Maker:
        return _Planner(self._columns, uses_core=False).step((), self._options)

    def run(self, rows: np.ndarray) -> Any:
        """The batch of these rows."""
        if (remaining := self._rows_until_copy) is not None:
            self._rows_until_copy = remaining - len(rows)
            if remaining < len(rows):
                self.copy_stacks()
        empty, plan = hand_over.allocator(), self._frozen or self
        if plan._witness and plan._witness.has_changed(rows):
            self._bind(self._columns, {})
        outputs = native.take(plan._native, rows, empty)
        root, columns = (
            (plan._root, plan._columns)
            if outputs is not None
            else (self._by_columns, self._columns)
        )
        if type(root) is _Names:  # the usual case, with the least Python
            batch = dict(zip(root, outputs))  # type: ignore[arg-type]  # noqa: B905
        else:
            batch = root(_Call(columns, rows, outputs or [], empty))
        if self._check_names:  # after a batch, since a name may lie within Python objects
            self._options.check_names()
            self._check_names = False
        return batch

    def run_on(self, chunks: Mapping[Any, Chunk], rows: np.ndarray) -> dict[Any, Any] | None:
        """The batch of other columns of numbers, which have the forms of the plan's own.

        It is None unless the C core makes all of it from them as they are. That saves most of `on`.
        """
        if type(self._root) is not _Names or EAGER.collate_functions():
            return None
        bound = []
        for field, places in self._gathered:
            sources = []
            for (path, options), source in zip(places, field.sources, strict=True):
                if options.vocabulary is not None:
                    return None
                sources.append(Source((chunks[path[0]],), *source[1:]))
            bound.append(Field(field.layout, field.dtype, tuple(sources), *field[3:]))
        outputs = native.take(native.plan(tuple(bound)), rows, hand_over.allocator())
        return None if outputs is None else dict(zip(self._root, outputs, strict=False))


def _size_of(stack: Field) -> int:
    elements = sum(chunk.values.size for source in stack.sources for chunk in source.chunks)
    return elements * stack.dtype.itemsize


def _has_room(size: int) -> bool:
    return size < _SMALL_BYTES or room.can_spare(size)


def _form_of(columns: Fields) -> list[tuple[Hashable, Any]]:
    return [(name, _form_of(c) if isinstance(c, Fields) else c.form) for name, c in columns.items()]


def _at(columns: Fields, path: Path) -> Any:
    return functools.reduce(operator.getitem, path, columns)  # type: ignore[arg-type]


def _stored(columns: Fields, path: Path, options: Options) -> Column:
    try:
        return fields.stored(_at(columns, path), options)
    except Refusal as refusal:
        raise refusal.inside(*path) from None


class _Planner:
    """One walk over the columns."""

    def __init__(self, columns: Fields, uses_core: bool) -> None:
        self._columns, self._uses_core = columns, uses_core
        self._custom = tuple(types for types, _ in EAGER.collate_functions())
        self._output_count = 0
        self.gathered: list[_Gathered] = []
        self.stored: dict[Path, Column] = {}

    def step(self, path: Path, options: Options) -> _Maker:
        """What makes the field at `path` without the C core, or with it for those within."""
        if self._needs_samples(path, options):
            return functools.partial(_from_samples, path, options)
        if isinstance(_at(self._columns, path), Fields):
            return self._record(path, options)
        return functools.partial(_from_column, path, options)

    def _needs_samples(self, path: Path, options: Options) -> bool:
        """Whether the field stays a list, or goes to a collate function that a user registered."""
        if options.keep or not self._custom:
            return options.keep
        column = _at(self._columns, path)
        length = column.length if isinstance(column, Column) else next(leaves(column))[1].length
        first = values_of(column, np.arange(min(length, 1)))
        return any(isinstance(value, self._custom) for value in first)

    def _column(self, path: Path, options: Options) -> Column:
        """The stored column at `path`, or one that the C core does not serve."""
        is_table = isinstance(_at(self._columns, path), Fields)
        if not self._uses_core or is_table or self._needs_samples(path, options):
            return Column()
        if path not in self.stored:
            self.stored[path] = _stored(self._columns, path, options)
        return self.stored[path]

    def _gather(self, field: Field, sources: list[tuple[Path, Options]]) -> int:
        """Add `field` to the call of the C core, and give the number of its output."""
        bare = tuple(source._replace(chunks=()) for source in field.sources)
        self.gathered.append(_Gathered(field._replace(sources=bare), sources))
        self._output_count += 1 + len(field.siblings)
        return self._output_count - 1 - len(field.siblings)

    def _record(self, path: Path, options: Options) -> _Maker:
        keys = list(_at(self._columns, path))
        by_field = dict(zip(keys, options.fields(keys), strict=True))
        stacks = stacking.among(options.stacks or {}, keys)
        stacked = self._stacks(path, stacks, by_field, options)
        if stacked:
            members = {member for own in stacks.values() for member in own}
            keys = [key for key in keys if key not in members]
            options = options._replace(stacks=None)
        found = {
            key: fields.of_column(self._column((*path, key), by_field[key]), by_field[key])
            for key in keys
        }
        is_finished = len(stacked) == len(stacks) and self._is_finished(
            path, found, by_field, [*keys, *stacked], options
        )
        steps: dict[Hashable, _Step] = {}
        siblings: dict[Hashable, _Step] = {}
        for key, field in found.items():
            place, own = (*path, key), by_field[key]
            if field is None:
                steps[key] = self.step(place, own)
            elif is_finished:
                steps[key] = first = self._gather(field, [(place, own)])
                names = _sibling_names(field, own)
                siblings |= {name: first + 1 + k for k, name in enumerate(names)}
            else:
                steps[key] = self._unfinished(field, place, own)
        steps |= stacked
        if is_finished:
            return _finished_record(steps | siblings)
        node = open_node(dict.fromkeys(steps))
        assert node is not None
        return functools.partial(_rebuilt_record, node, list(steps.items()), options)

    def _stacks(
        self, path: Path, stacks: stacking.Stacks, by_field: dict[Any, Options], options: Options
    ) -> dict[Hashable, _Step]:
        """The step of each stack, if the C core serves them all, and else of none."""
        members = {member for own in stacks.values() for member in own}
        shifted_by = {own.flat.shift_by for own in by_field.values() if own.flat}
        if (by_field.keys() - members) & stacks.keys() or shifted_by & (members | stacks.keys()):
            return {}
        found = {}
        for name, own in stacks.items():
            by_member = [by_field[member] for member in own]
            columns = [self._column((*path, member), by_field[member]) for member in own]
            if (field := fields.of_stack(columns, by_member, options.field(name))) is None:
                return {}
            found[name] = field, [((*path, member), by_field[member]) for member in own]
        return {name: self._gather(*pair) for name, pair in found.items()}

    def _is_finished(
        self,
        path: Path,
        found: dict[Hashable, Field | None],
        by_field: dict[Any, Options],
        names: list[Hashable],
        options: Options,
    ) -> bool:
        """Whether `records.rebuild` would do no more than put the siblings last."""
        siblings: list[Hashable] = []
        for key, field in found.items():
            own = by_field[key]
            if field is not None:
                siblings += _sibling_names(field, own)
            is_leaf = isinstance(_at(self._columns, (*path, key)), Column)
            may_have_more = field is None and is_leaf and (own.flat or own.arrangement)
            if may_have_more or (own.flat is not None and own.flat.shift_by is not None):
                return False
        is_cast = any("dtypes" in options.field(name, only="dtypes").named for name in siblings)
        is_repeated = len({*names, *siblings}) < len(names) + len(siblings)
        return not (is_cast or is_repeated or options.own_masks(list(found)))

    def _unfinished(self, field: Field, path: Path, options: Options) -> _Step:
        """The step of a field of the C core, in the form that `records.rebuild` takes."""
        if field.layout == "flat" and (flat := options.flat) is not None:
            first = self._gather(field._replace(siblings=("lengths",)), [(path, options)])
            return lambda call: flattening.Flattened(
                call.outputs[first], call.outputs[first + 1].numpy(), flat, 0
            )
        first, names = self._gather(field, [(path, options)]), _sibling_names(field, options)
        if not names:
            return first
        return lambda call: padding.Padded(
            call.outputs[first], dict(zip(names, call.outputs[first + 1 :], strict=False))
        )


def _sibling_names(field: Field, options: Options) -> list[Hashable]:
    return [getattr(options.flat or options.arrangement, kind) for kind in field.siblings]


def _from_samples(path: Path, options: Options, call: _Call) -> object:
    values = values_of(_at(call.columns, path), call.rows)
    return batches.field(values, options._replace(empty=call.empty), EAGER)


def _from_column(path: Path, options: Options, call: _Call) -> object:
    column: Column = _at(call.columns, path).stored(options)
    return column.batch(call.rows, options._replace(empty=call.empty))


def _made(steps: Sequence[tuple[Hashable, _Step]], call: _Call) -> dict[Hashable, Any]:
    made = {}
    for key, step in steps:
        try:
            made[key] = call.outputs[step] if isinstance(step, int) else step(call)
        except Refusal as refusal:
            refusal.inside(key)
            raise
    return made


def _finished_record(steps: dict[Hashable, _Step]) -> _Maker:
    if list(steps.values()) == list(range(len(steps))):
        return _Names(steps)
    return functools.partial(_made, list(steps.items()))


def _rebuilt_record(
    node: Node, steps: list[tuple[Hashable, _Step]], options: Options, call: _Call
) -> object:
    return records.rebuild(node, list(_made(steps, call).values()), options)
