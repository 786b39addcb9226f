"""Type aliases for the linker."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from pytensor.graph.basic import Apply, Variable

Node: TypeAlias = Apply[Any]
Var: TypeAlias = Variable[Any, Any]
# What a variable holds at run time. A user's PyTensor type can make that any object.
Value: TypeAlias = Any
# PyTensor's storage for one value: a list of length one.
Cell: TypeAlias = list[Value]
# Takes one value for each input of a node, and returns one for each output.
StepFunction: TypeAlias = Callable[..., Sequence[Value]]
# The same with the inputs in one sequence, as a program takes them.
ListFunction: TypeAlias = Callable[[Sequence[Value]], list[Value]]
