"""``python -m torchferry``: print the versions in use and the active mechanisms."""

import platform
from importlib import metadata

import numpy as np
import torch

from torchferry import _memory

_OTHER_PACKAGES = ("ml_dtypes", "scipy", "pytensor", "ray")


def _installed_version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def main() -> None:
    """Print the report."""
    versions = {
        "torchferry": _installed_version("torchferry"),
        "python": f"{platform.python_version()} on {platform.platform()}",
        "torch": torch.__version__,
        "numpy": np.__version__,
        **{package: _installed_version(package) for package in _OTHER_PACKAGES},
    }
    print("Versions")
    for package, version in versions.items():
        print(f"  {package:<12}{version}")
    print("Mechanisms for sharing memory", flush=True)
    for name, reason in _memory.mechanisms().items():
        print(f"  {name:<12}{'active' if reason is None else f'inactive: {reason}'}")


if __name__ == "__main__":
    main()
