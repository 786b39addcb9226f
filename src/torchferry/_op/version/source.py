"""What a Python function says, in a form that is the same on every Python and under -O.

Saved programs hold digests of this form. A change to it would orphan them.
"""

import ast
import copy
import dis
import functools
import linecache
import sys
import types
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

_Function = ast.FunctionDef | ast.Lambda
_IGNORED_FIELDS = ("ctx", "kind", "type_comment", "type_params", "annotation", "returns")


class Meaning(NamedTuple):
    text: str
    # What the code reads from outside itself, as dotted names such as ("np", "sin").
    references: list[tuple[str, ...]]


def meaning(function: types.FunctionType) -> Meaning:
    """The syntax tree of `function` or, if its source is gone or has changed, its bytecode."""
    code = function.__code__
    source = "".join(linecache.getlines(code.co_filename, function.__globals__))
    if code.co_filename == "<string>" and "-c" in sys.orig_argv[:-1]:
        source = sys.orig_argv[sys.orig_argv.index("-c") + 1]
    return _meaning(code, source)


@functools.lru_cache(256)
def _meaning(code: types.CodeType, source: str) -> Meaning:
    node = _find(code, source)
    if node is None:
        return Meaning(" ".join(_bytecode(code)), references(code, code.co_freevars))
    tree = _stripped(node)
    module = ast.Module([tree if isinstance(tree, ast.FunctionDef) else ast.Expr(tree)], [])
    # Compiled alone, the function reads the variables of its closure as globals.
    outer = references(_compile(ast.fix_missing_locations(module), optimize=0), ())
    _number_locals(tree, {reference[0] for reference in outer})
    return Meaning(_dump(tree), outer)


def _compile(tree: ast.Module, optimize: int = -1) -> types.CodeType:
    with warnings.catch_warnings(action="ignore"):  # the import has given them already
        return compile(tree, "<op>", "exec", dont_inherit=True, optimize=optimize)


@functools.lru_cache(4)
def _parse(source: str) -> tuple[list[_Function], set[types.CodeType]]:
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
        codes = set(nested_code(_compile(tree)))
    except (SyntaxError, ValueError):
        return [], set()
    return [node for node in ast.walk(tree) if isinstance(node, _Function)], codes


def nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from nested_code(constant)


def instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    """Those of `code` and of the code nested in it."""
    for part in nested_code(code):
        yield from dis.get_instructions(part)


def _find(code: types.CodeType, source: str) -> _Function | None:
    nodes, codes = _parse(source)
    if code not in codes:
        return None
    found = [
        node
        for node in nodes
        if getattr(node, "name", "<lambda>") == code.co_name
        and [*getattr(node, "decorator_list", ()), node][0].lineno == code.co_firstlineno
    ]
    if len(found) > 1:  # Lambdas on one line. ast.walk gives the innermost last.
        found = [node for node in found if isinstance(node, ast.Lambda) and _holds(node.body, code)]
    return found[-1] if found else None


def _holds(node: ast.expr, code: types.CodeType) -> bool:
    start, end = (node.lineno, node.col_offset), (node.end_lineno, node.end_col_offset)
    return any(
        start <= (line, column) < (end_line, end_column) <= end
        for line, end_line, column, end_column in code.co_positions()
        if column is not None
    )


def _stripped(node: _Function) -> _Function:
    """A copy with no name, decorators or defaults. The defaults count by their values."""
    tree: _Function = _Stripper().visit(copy.deepcopy(node))
    tree.args.defaults, tree.args.kw_defaults = [], [None] * len(tree.args.kwonlyargs)
    if isinstance(tree, ast.FunctionDef):
        tree.name, tree.decorator_list = "function", []
    return tree


class _Stripper(ast.NodeTransformer):
    """Removes what cannot change a result: docstrings, annotations and assertions."""

    def visit_Expr(self, node: ast.Expr) -> ast.AST:
        return ast.Pass() if isinstance(node.value, ast.Constant) else self.generic_visit(node)

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        return ast.Pass()

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        return self.generic_visit(
            ast.Assign([node.target], node.value) if node.value else ast.Pass()
        )

    def visit_arg(self, node: ast.arg) -> ast.AST:
        return ast.arg(node.arg)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.returns = None
        return self.generic_visit(node)

    def visit_Nonlocal(self, node: ast.Nonlocal) -> ast.AST:
        return ast.Global(node.names)


def _number_locals(tree: _Function, outer: set[str]) -> None:
    nodes = list(ast.walk(tree))
    kept = outer | {node.arg for node in nodes if isinstance(node, ast.arg)}
    names = [node for node in nodes if isinstance(node, ast.Name) and node.id not in kept]
    assigned = dict.fromkeys(name.id for name in names if isinstance(name.ctx, ast.Store))
    numbers = {name: str(number) for number, name in enumerate(assigned)}
    for name in names:
        name.id = numbers.get(name.id, name.id)


def _dump(x: object) -> str:
    """Like ast.dump, whose text depends on the version of Python."""
    if isinstance(x, ast.Constant):
        return ascii(x.value)
    if isinstance(x, list):
        return f"[{','.join(_dump(item) for item in x if not isinstance(item, ast.Pass))}]"
    if isinstance(x, ast.JoinedStr):  # some parsers add empty strings
        return "f" + _dump([part for part in x.values if getattr(part, "value", None) != ""])
    if not isinstance(x, ast.AST):
        return ascii(x)
    fields = [
        f"{name}={_dump(value)}"
        for name, value in ast.iter_fields(x)
        if name not in _IGNORED_FIELDS and value not in (None, [])
    ]
    return f"{type(x).__name__}({','.join(fields)})"


def _bytecode(code: types.CodeType) -> Iterator[str]:
    for part in nested_code(code):
        yield from part.co_varnames[: part.co_argcount + part.co_kwonlyargcount]
        yield part.co_exceptiontable.hex()
        for instruction in dis.get_instructions(part):
            value = instruction.argval
            if isinstance(value, frozenset):
                value = sorted(map(ascii, value))
            yield instruction.opname
            yield "code" if isinstance(value, types.CodeType) else ascii(value)


def references(code: types.CodeType, cells: tuple[str, ...]) -> list[tuple[str, ...]]:
    """The outer names that `code` reads. One that it also assigns is a cache or a counter."""
    chains: list[list[str]] = []
    assigned = set()
    chain: list[str] = []
    for instruction in instructions(code):
        name, value = instruction.opname, instruction.argval
        if name == "LOAD_GLOBAL" or (name == "LOAD_DEREF" and value in cells):
            chains.append(chain := [value])
        elif name in ("LOAD_ATTR", "LOAD_METHOD"):
            chain.append(value)
        elif name != "EXTENDED_ARG":
            chain = []
            if name == "STORE_GLOBAL" or (name == "STORE_DEREF" and value in cells):
                assigned.add(value)
    return sorted({tuple(chain) for chain in chains if chain[0] not in assigned})


def assigned_names(code: types.CodeType) -> set[str]:
    """The globals, outer variables and attributes that `code` assigns."""
    return {
        instruction.argval
        for instruction in instructions(code)
        if instruction.opname in ("STORE_GLOBAL", "STORE_ATTR")
        or (instruction.opname == "STORE_DEREF" and instruction.argval in code.co_freevars)
    }


def reads_only_numpy(function: object) -> bool:
    """Whether all that `function` takes from outside its arguments is NumPy, SciPy or math."""
    if not isinstance(function, types.FunctionType):
        return isinstance(function, np.ufunc)
    if function.__closure__ or function.__defaults__ or function.__kwdefaults__:
        return False
    for instruction in instructions(function.__code__):
        if instruction.opname == "IMPORT_NAME":
            return False
        if instruction.opname == "LOAD_GLOBAL":
            value = function.__globals__.get(instruction.argval)
            name = value.__name__ if isinstance(value, types.ModuleType) else ""
            if name.partition(".")[0] not in ("numpy", "scipy", "math"):
                return False
    return True
