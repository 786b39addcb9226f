"""Leaves out the doctests that cannot be imported without Ray."""

from importlib.util import find_spec

collect_ignore = [] if find_spec("ray") else ["src/torchferry/ray"]
