"""How format 1 hashed a function: by its bytecode, and by what its names were bound to at first."""

import dis
import types
from collections.abc import Callable, Iterator

from torchferry._op.version import source
from torchferry._op.version.walk import Parts, cells_of, is_from_library

MAX_BYTES = 1 << 26
_COUNTED = ("CALL", "CALL_KW", "BUILD_LIST", "BUILD_TUPLE", "IS_OP", "CONTAINS_OP")


def parts(data_parts: Callable[[object], Parts], x: object) -> Parts:
    if isinstance(x, types.CodeType):
        return list(_instructions(x))
    if isinstance(x, types.FunctionType) and not is_from_library(x):
        return [x.__code__, x.__defaults__, x.__kwdefaults__, *_cells_and_globals(x)]
    return data_parts(x)


def _cells_and_globals(function: types.FunctionType) -> Parts:
    names = {
        instruction.argval
        for instruction in source.instructions(function.__code__)
        if instruction.opname == "LOAD_GLOBAL"
    }
    return [*cells_of(function).values(), *map(function.__globals__.get, sorted(names))]


def _instructions(code: types.CodeType) -> Iterator[object]:
    yield from code.co_varnames[: code.co_argcount]
    for instruction in dis.get_instructions(code):
        name, opcode, value = instruction.opname, instruction.opcode, instruction.argval
        if opcode in dis.hasconst:
            yield code.co_consts[instruction.arg or 0]
        elif opcode in dis.hasname or opcode in dis.haslocal or opcode in dis.hasfree:
            yield from value if isinstance(value, tuple) else [value]
        elif name in _COUNTED:
            yield f"{name.removesuffix('_KW')} {instruction.arg}"
        elif name == "BINARY_OP":
            yield instruction.argrepr
        elif name == "COMPARE_OP":
            yield value
        elif name.startswith("UNARY_") or "_IF_" in name:
            yield name.rpartition("_IF_")[2]
