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
from torchferry._op.calls.signature import Signature
from torchferry._op.version import source
from torchferry._op.version.snapshot import Snapshot
from torchferry._op.version.walk import Digest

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
    on_inaccurate: OnInaccurate = "raise"

    def __post_init__(self) -> None:
        self.serial = next(_serials)
        self.snapshot = None if self.version else self._snapshot()
        self._has_run = False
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
        module = getattr(self.function, "__module__", None) or ""
        self.is_built_in = module.partition(".")[0] == "torchferry"
        self.may_read_tensors = not (self.is_built_in or source.reads_only_numpy(self.function))
        # Compiled graphs know the op by this. It is random, because torch's caches outlive the
        # process and know nothing of the shapes that a graph was traced with.
        self.token = uuid.uuid4().hex
        # The calls that graphs name, by key. They live as long as the op.
        self.traced_calls: dict[str, object] = {}
        self.rules_changed()

    def rules_changed(self) -> None:
        """Forget what was learnt about the rules. No compiled graph holds any of it."""
        self.rule_defaults.clear()
        self.tangents_used.clear()
        self.variables: Any = None  # which `readings` finds
        # Whether a torch rule is all there is to a backward pass.
        self.has_plain_vjp = bool(self.signature and self.vjp) and not (
            self.numpy_vjp or self.state or self.finite_differences
        )

    def current_version(self) -> str:
        """What a saved program knows the op by, together with its name."""
        return self.snapshot.digest(self.state).text if self.snapshot else self.version

    def has_version(self, version: str) -> bool:
        if version == self.current_version():
            return True
        earlier = self.snapshot.earlier_digests(self.state) if self.snapshot else ()
        return any(digest.text == version for digest in earlier)

    def prepare_to_run(self) -> None:
        """Before the function first runs, note the data that it may change."""
        if self.snapshot and not self._has_run:
            self.snapshot.extend()
        self._has_run = True

    def digest_now(self) -> Digest:
        return self._snapshot().digest(self.state)

    def _snapshot(self) -> Snapshot:
        signature = self.signature and str(self.signature)
        return Snapshot(self.function, signature, self.out, self.dtype, self.vectorized)


_by_token: weakref.WeakValueDictionary[str, Definition] = weakref.WeakValueDictionary()


def register(definition: Definition) -> None:
    """Let graphs find `definition` for as long as it lives."""
    with lock:
        _by_token[definition.token] = definition


def with_token(token: str) -> Definition:
    return _by_token[token]


def living() -> list[Definition]:
    with lock:
        return list(_by_token.values())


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
    return [definition for definition in living() if definition.name == name]
