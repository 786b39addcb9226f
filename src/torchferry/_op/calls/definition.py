"""What an op is, and the register of the ops of this process."""

import dataclasses
import gc
import itertools
import os
import re
import threading
import uuid
import weakref
from collections.abc import Callable
from typing import Any, Literal

import torch

from torchferry._op.calls.plan import Plan
from torchferry._op.signature import Signature
from torchferry._op.version.digest import Digest, Snapshot

OnInaccurate = Literal["warn", "raise", "ignore"]

# Guards the registers of ops, calls and operators. No code of a user runs while it is held,
# so a fork can wait for it, and the child then finds them all complete.
lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
    )

_serials = itertools.count()


@dataclasses.dataclass(eq=False)
class Definition:
    """The function of an op, its options and its rules. Pickles hold these fields by name."""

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
    version: str = ""  # empty for the default, a digest
    writable: bool = False
    state: bool = False
    numpy_vjp: bool = False
    numpy_jvp: bool = False
    step: float | None = None
    noise: float | None = None
    on_inaccurate: OnInaccurate = "warn"

    def __post_init__(self) -> None:
        self.serial = next(_serials)
        self.snapshot = None if self.version else self._snapshot()
        self.operator_name = "_".join(["numpy", *re.findall("[A-Za-z0-9]+", self.name)])
        self.is_elementwise = bool(self.signature and not any(map(any, self.signature)))
        # Whether the kernel can call the function with its arrays as they are.
        self.takes_views = bool(self.signature) and not (self.writable or self.state)
        self.has_dynamic_sizes = False  # known once `out` has run
        # By the form of a call, then by the shapes and dtypes of its tensors.
        self.plans: dict[object, dict[object, Plan]] = {}
        self.rule_defaults: dict[str, dict[str, object]] = {}
        # The inputs whose tangents the NumPy jvp rule is known to use.
        self.tangents_used: set[tuple[object, ...]] = set()
        # Compiled graphs hold the revision. It is random, because torch's caches outlive
        # the process and know nothing of the rules and shapes that a graph was traced with.
        self.revision = ""

    def current_version(self) -> str:
        """What a saved program knows the op by, together with its name."""
        return self.snapshot.digest(self.state).text if self.snapshot else self.version

    def has_version(self, version: str) -> bool:
        if version == self.current_version():
            return True
        return self.snapshot is not None and version == self.snapshot.digest_in_format_1().text

    def digest_now(self) -> Digest:
        return self._snapshot().digest(self.state)

    def _snapshot(self) -> Snapshot:
        signature = self.signature and str(self.signature)
        return Snapshot(self.function, signature, self.out, self.dtype, self.vectorized)


@dataclasses.dataclass
class _Users:
    """The compiled graphs that do not notice by themselves when an op changes."""

    # Ops whose traced rules call it.
    callers: weakref.WeakSet[Definition] = dataclasses.field(default_factory=weakref.WeakSet)
    # Whether an exported graph, which holds no revision, was compiled with it.
    unguarded: bool = False


_by_revision: weakref.WeakValueDictionary[str, Definition] = weakref.WeakValueDictionary()
# By name, since a rule that called an earlier op of that name may mean a new one now.
_users: dict[str, _Users] = {}


def revise(definition: Definition) -> None:
    """Register a new or changed op. Graphs that were compiled with it go out of date."""
    definition.rule_defaults.clear()
    definition.tangents_used.clear()
    must_reset = False
    with lock:
        stale = [definition]
        for changed in stale:
            _by_revision.pop(changed.revision, None)
            changed.revision = uuid.uuid4().hex
            _by_revision[changed.revision] = changed
            if users := _users.pop(changed.name, None):
                must_reset |= users.unguarded
                stale += users.callers
    if must_reset:
        torch.compiler.reset()


def note_traced_call(definition: Definition, caller: Definition) -> None:
    """Record that a rule of `caller` has put `definition` in a graph."""
    with lock:
        _users.setdefault(definition.name, _Users()).callers.add(caller)


def note_unguarded_compile(definition: Definition) -> None:
    """Keep torch's caches right for an exported graph, which holds no revision."""
    with lock:
        _users.setdefault(definition.name, _Users()).unguarded = True
    if definition.revision not in torch.compiler.config.cache_key_tag:
        torch.compiler.config.cache_key_tag += definition.revision


def with_revision(revision: str) -> Definition:
    return _by_revision[revision]


def find(name: str, version: str) -> Definition:
    """The op that a program from another process means."""
    if len(_named(name)) > 1:
        gc.collect()  # an op that was redefined lingers in a cycle with its rules
    matching = [definition for definition in _named(name) if definition.has_version(version)]
    if not matching:
        raise RuntimeError(
            f"This program calls the numpy_op {name!r} at version {version!r}, which is not "
            "defined here. Import the module that defines it. If its code, or a value that it "
            f"refers to, has changed and it should be run anyway, define it with "
            f"version={version!r}."
        )
    if len(matching) > 1:
        now = {definition.digest_now() for definition in matching}
        if len(now) > 1 or not now.pop().complete:
            raise RuntimeError(
                f"This program calls the numpy_op {name!r}, and {len(matching)} ops here could "
                "be that one. Give each its own name=, and export the program again."
            )
    return max(matching, key=lambda definition: definition.serial)


def _named(name: str) -> list[Definition]:
    with lock:
        return [definition for definition in _by_revision.values() if definition.name == name]
