"""Keeping torch from hanging in a forked process, such as a PyMC chain."""

import os

import torch

# Not empty in a forked child that has yet to run torch code for PyTensor.
just_forked: list[bool] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: just_forked.append(True))


def use_one_thread_if_forked() -> None:
    """A forked child lacks its parent's OpenMP threads, and would wait for them for ever."""
    if just_forked:
        torch.set_num_threads(1)
        just_forked.clear()
