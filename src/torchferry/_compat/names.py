"""Looks up private torch names so that a missing one breaks only its own feature."""

import pkgutil
from typing import Any

import torch


class PrivateNames:
    """The private names that one feature needs, as attributes.

    ``PrivateNames("tracing", state="torch._C:_get_tracing_state").state`` is that function. All
    names are looked up at the first use of any, so a feature fails before it has done anything.
    """

    def __init__(self, feature: str, **paths: str) -> None:
        self.feature = feature
        self.paths = paths

    def require(self) -> None:
        """Look up every name. Raises RuntimeError if this torch lacks one."""
        found = {}
        for key, path in self.paths.items():
            try:
                found[key] = pkgutil.resolve_name(path)
            except (ImportError, AttributeError) as error:
                raise RuntimeError(
                    f"torchferry needs {path} for {self.feature}, and torch {torch.__version__} "
                    "does not have it. Upgrade torchferry, or install a torch that it supports."
                ) from error
        vars(self).update(found)

    def __getattr__(self, key: str) -> Any:
        if key not in self.paths:
            raise AttributeError(key)
        self.require()
        return vars(self)[key]


def optional(path: str, default: Any) -> Any:
    """The object at `path`, or `default` if torch lacks it. For names that can be done without."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return default
