"""The settings of one plan of a graph, and what planning finds out."""

import dataclasses
from typing import Literal, NamedTuple, TypeAlias

import torch
from pytensor.graph.op import Op
from pytensor.link.basic import PerformLinker

from torchferry._rules.watch import Watch
from torchferry.pytensor._core import tracing

CompileOption: TypeAlias = bool | Literal["auto"]


class BaseLinker(PerformLinker):
    """What a lowering can know of a `TorchLinker` that it meets in an Op's own mode."""

    compile: CompileOption


class UnknownClosure(NamedTuple):
    """An Op whose torch code may read tensors that are no inputs of the program."""

    op: Op
    # Lists the tensors that the code can reach. Code with no watch is never traced.
    watch: Watch | None


@dataclasses.dataclass(eq=False)
class Findings:
    """What the planner and the lowerings record, for all the programs of one plan."""

    fallen_back: list[Op] = dataclasses.field(default_factory=list)
    # The tensors that wrapped torch functions capture, by id.
    captured: dict[int, torch.Tensor] = dataclasses.field(default_factory=dict)
    unknown_closures: list[UnknownClosure] = dataclasses.field(default_factory=list)
    # The plan holds while none of these has changed. There is one for each piece of user code.
    watches: dict[object, Watch] = dataclasses.field(default_factory=dict)
    has_failed_to_compile: bool = False

    def are_outdated(self) -> bool:
        """Whether the user's code would now read other values than when it was planned."""
        if not any(map(Watch.has_changed, list(self.watches.values()))):
            return False
        # A trace in another thread patches some globals until it ends.
        with tracing.LOCK:
            return any(map(Watch.has_changed, list(self.watches.values())))


@dataclasses.dataclass(frozen=True)
class Context:
    """The settings of one PyTensor function, as its lowerings see them."""

    device: torch.device
    compile: CompileOption
    fallback: Literal["allow", "raise"]
    # Whether tensors leave the function, so that autograd may record it.
    differentiable: bool
    # False once the user's code has changed too often. It is then called as it stands.
    watches_user_code: bool = True
    findings: Findings = dataclasses.field(default_factory=Findings)

    def note_python_loop(self, op: Op) -> None:
        """List `op` among the fallbacks, since Python makes each of its steps."""
        if self.compile is not False and op not in self.findings.fallen_back:
            self.findings.fallen_back.append(op)

    def may_hide_gradient(self, closures: int) -> bool:
        """Whether code planned since there were so many `closures` may read a hidden weight."""
        return self.differentiable and len(self.findings.unknown_closures) > closures
