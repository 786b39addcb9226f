"""What an op is, and the register of the ops of this process."""

import dataclasses
import gc
import re
import threading
import uuid
import weakref
from collections.abc import Callable
from typing import Any

import torch

from torchferry._op.fingerprint import Fingerprint, fingerprint
from torchferry._op.signature import Signature


@dataclasses.dataclass(eq=False)
class Definition:
    """The function of an op, its options and its rules."""

    name: str
    function: Callable[..., Any]
    signature: Signature | None = None
    out: Callable[..., Any] | None = None
    dtype: torch.dtype | tuple[torch.dtype | None, ...] | None = None
    vectorized: bool = False
    finite_differences: bool = False
    workers: int = 1
    vjp: Callable[..., Any] | None = None
    jvp: Callable[..., Any] | None = None
    has_outputs: bool = True
    # What a saved program knows the op by, together with its name.
    version: str = ""

    def __post_init__(self) -> None:
        self.version = self.version or self.fingerprint().digest
        self.overload: Any = None
        self.plans: dict[tuple[Any, ...], Any] = {}  # the kernel's, by shapes and dtypes
        # Compiled graphs hold the revision. It is random, because torch's caches outlive
        # the process and know nothing of the rules and shapes that a graph was traced with.
        self.revision = ""
        # Ops whose traced rules call this one, and so go stale with it.
        self.dependents: weakref.WeakSet[Definition] = weakref.WeakSet()
        self.compiled_without_guard = False

    @property
    def operator_name(self) -> str:
        return "_".join(["numpy", *re.findall("[A-Za-z0-9]+", self.name)])

    def fingerprint(self) -> Fingerprint:
        signature = self.signature and str(self.signature)
        return fingerprint(self.function, signature, self.out, self.dtype, self.vectorized)


_lock = threading.RLock()
_by_revision: "weakref.WeakValueDictionary[str, Definition]" = weakref.WeakValueDictionary()
_by_name: "dict[str, weakref.WeakKeyDictionary[Definition, None]]" = {}


def register(definition: Definition) -> None:
    with _lock:
        namesakes = _by_name.setdefault(definition.name, weakref.WeakKeyDictionary())
        for earlier in list(namesakes):
            # A rule that called the earlier op by name may mean the new one now.
            _invalidate_users(earlier, {earlier})
        namesakes[definition] = None
        revise(definition)


def revise(definition: Definition, done: set[Definition] | None = None) -> None:
    """Make every graph that was compiled with `definition` out of date."""
    with _lock:
        _by_revision.pop(definition.revision, None)
        definition.revision = uuid.uuid4().hex
        _by_revision[definition.revision] = definition
        _invalidate_users(definition, set() if done is None else done)


def _invalidate_users(definition: Definition, done: set[Definition]) -> None:
    done.add(definition)
    if definition.compiled_without_guard:
        definition.compiled_without_guard = False
        torch.compiler.reset()
    while definition.dependents:
        dependent = definition.dependents.pop()
        if dependent not in done:
            revise(dependent, done)


def note_unguarded_compile(definition: Definition) -> None:
    """Keep torch's caches right for an exported graph, which holds no revision."""
    definition.compiled_without_guard = True
    if definition.revision not in torch.compiler.config.cache_key_tag:
        torch.compiler.config.cache_key_tag += definition.revision


def with_revision(revision: str) -> Definition:
    return _by_revision[revision]


def find(name: str, version: str) -> Definition:
    """The op that a program from another process means."""
    if len(_matching(name, version)) > 1:
        gc.collect()  # an op that was redefined lingers in a cycle with its rules
    matching = _matching(name, version)
    if not matching:
        raise RuntimeError(
            f"This program calls the numpy_op {name!r} at version {version!r}, which is not "
            "defined here. Import the module that defines it. If its code, or a value that it "
            f"refers to, has changed and it should be run anyway, define it with "
            f"version={version!r}."
        )
    if len(matching) > 1:
        now = {definition.fingerprint() for definition in matching}
        if len(now) > 1 or not now.pop().complete:
            raise RuntimeError(
                f"This program calls the numpy_op {name!r}, and {len(matching)} ops here could "
                "be that one. Give each its own name=, and export the program again."
            )
    return matching[-1]


def _matching(name: str, version: str) -> list[Definition]:
    with _lock:
        return [d for d in _by_name.get(name, ()) if d.version == version]
