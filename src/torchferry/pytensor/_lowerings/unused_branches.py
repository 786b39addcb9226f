"""A zero gradient through the branch that a switch did not take."""

from collections.abc import Callable

import torch


def ignoring_unused(run: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Make an elementwise function give a zero gradient wherever it receives one.

    A switch sends zeros to the branch that it did not take. If that branch is infinite or NaN,
    as a log-density is outside its support, autograd's product is NaN. PyTensor rewrites its own
    gradients to avoid that, and this does the same for torch's.
    """

    def guarded(*inputs: torch.Tensor) -> torch.Tensor:
        if not torch.is_grad_enabled() or not any(x.requires_grad for x in inputs):
            return run(*inputs)
        # Views of the full shape, whose hooks see this use alone and see it before any sum.
        shape = torch.broadcast_shapes(*[x.shape for x in inputs])
        inputs = tuple(x.expand(shape) if x.requires_grad else x for x in inputs)
        output = run(*inputs)
        unused: list[torch.Tensor] = []

        def note(cotangent: torch.Tensor | None) -> None:
            unused[:] = [] if cotangent is None else [cotangent == 0]

        def mend(gradient: torch.Tensor | None) -> torch.Tensor | None:
            if gradient is None or not unused:
                return None
            return torch.where(unused[0] & gradient.isnan(), 0, gradient)

        if output.requires_grad:
            output.register_hook(note)
            for x in inputs:
                if x.requires_grad:
                    x.register_hook(mend)
        return output

    return guarded
