"""Who keeps memory alive, and who may write to it, when torch and NumPy share it."""

from collections.abc import Callable

from torchferry._memory import holds
from torchferry._memory.batches import ring
from torchferry._memory.readonly import file_map, leases, write_hook
from torchferry._memory.readonly.loans import ACTIVE, shared_view
from torchferry._memory.readonly.sharing import share, share_writable, worth_sharing
from torchferry._memory.sources import check_source
from torchferry._memory.switches import Unavailable

__all__ = [
    "ACTIVE",
    "check_source",
    "mechanisms",
    "share",
    "share_writable",
    "shared_view",
    "worth_sharing",
]


def mechanisms() -> dict[str, str | None]:
    """For each mechanism, the reason why it is inactive, or None if it is active."""
    checks: dict[str, Callable[[], object]] = {
        holds.NAME: holds.check,
        file_map.NAME: file_map.check,
        leases.NAME: leases.check,
        write_hook.NAME: write_hook.check,
        ring.NAME: ring.Ring,
    }
    reasons: dict[str, str | None] = dict.fromkeys(checks)
    for name, check in checks.items():
        try:
            check()
        except Unavailable as error:
            reasons[name] = str(error)
    return reasons
