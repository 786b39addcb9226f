"""The plans of a function's graph. It gets a new one when the user's code in it has changed."""

import dataclasses
import uuid
import weakref
from collections.abc import Sequence

import torch

from torchferry._rules import transforms as torch_transforms
from torchferry.pytensor._core import tracing
from torchferry.pytensor._core.context import Context, Findings
from torchferry.pytensor._core.types import Var
from torchferry.pytensor._planner.plan import plan
from torchferry.pytensor._program.transforms import Path

# Code that keeps changing would otherwise be traced and compiled for ever.
_MOST_CHANGES = 8

GRAPHS: "weakref.WeakValueDictionary[str, LinkedGraph]" = weakref.WeakValueDictionary()
LINKS: "weakref.WeakValueDictionary[str, Link]" = weakref.WeakValueDictionary()


class Link:
    """One plan of `graph`. A graph of torch.compile knows it by `key`, and its `paths` by index."""

    def __init__(self, graph: "LinkedGraph", context: Context) -> None:
        self.graph = graph
        self.context = context
        # Constants made in inference mode could not be saved for a later backward pass.
        with torch.inference_mode(False):
            self.program = plan(
                graph.inputs, graph.outputs, context, copy_outputs=True, outermost=True
            )
        # Random, so that torch's caches on disk never take one function for another.
        self.key = uuid.uuid4().hex
        self.paths: list[Path] = []
        LINKS[self.key] = self


class LinkedGraph:
    """A graph, and the `latest` link that was made of it."""

    def __init__(self, inputs: Sequence[Var], outputs: Sequence[Var], context: Context) -> None:
        self.inputs, self.outputs = inputs, outputs
        self.latest = Link(self, context)
        self._previous: Link | None = None
        self._changes = 0
        self.key = uuid.uuid4().hex
        GRAPHS[self.key] = self

    def current(self) -> Link:
        """A link that gives what the user's code gives now."""
        link = self.latest
        if not link.context.findings.watches or not link.context.findings.are_outdated():
            return link
        with tracing.LOCK, torch_transforms.suspended():
            if self.latest is link:
                context = dataclasses.replace(
                    link.context,
                    watches_user_code=self._changes < _MOST_CHANGES,
                    findings=Findings(),
                )
                # The old link stays for a while, so that torch.compile can learn why it is refused.
                self._previous, self.latest = link, Link(self, context)
                self._changes += 1
            return self.latest
