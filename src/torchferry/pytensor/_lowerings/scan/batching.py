"""The vmap rule of a loop: one loop over the whole batch, which can still run in C."""

from collections.abc import Callable, Sequence

import torch
from pytensor.scan.op import ScanInfo

from torchferry._compat import linked, modes, wrappers
from torchferry.pytensor._core import forms
from torchferry.pytensor._core.context import Context
from torchferry.pytensor._core.steps import Routine, Step
from torchferry.pytensor._core.types import StepFunction, Value
from torchferry.pytensor._program import transforms
from torchferry.pytensor._program.program import Program

# Takes which inputs have a batch axis in front, and the inputs. Each result has that axis.
OnBatch = Callable[[tuple[bool, ...], Sequence[Value]], Sequence[torch.Tensor]]


def with_vmap_rule(loop: StepFunction, on_batch: OnBatch) -> StepFunction:
    """`loop`, which hands a call to `on_batch` if vmap follows it and autograd does not."""

    def run(*inputs: Value) -> Sequence[Value]:
        if not _is_only_mapped(inputs):
            return loop(*inputs)
        return list(_Mapped.apply(loop, on_batch, *inputs))  # type: ignore[no-untyped-call]

    return run


def _is_only_mapped(inputs: Sequence[Value]) -> bool:
    return bool(
        modes.has_transforms()
        and set(linked.active_transforms()) == {"Vmap"}
        and wrappers.forward_ad_level() < 0
        and not any(
            forms.carries_gradient(torch.func.debug_unwrap(x))
            for x in inputs
            if isinstance(x, torch.Tensor)
        )
    )


class _Mapped(torch.autograd.Function):
    @staticmethod
    def forward(loop: StepFunction, on_batch: OnBatch, *inputs: Value) -> tuple[Value, ...]:
        return tuple(loop(*inputs))

    @staticmethod
    def setup_context(ctx: object, inputs: object, output: object) -> None:
        pass

    @staticmethod
    def vmap(
        info: object,
        axes: Sequence[int | None],
        loop: StepFunction,
        on_batch: OnBatch,
        *inputs: Value,
    ) -> tuple[tuple[torch.Tensor, ...], tuple[int | None, ...]]:
        results = on_batch(*transforms.batch_first(inputs, axes[2:]))
        return tuple(results), transforms.batch_axes(results)


def batch_last(info: ScanInfo, mapped: Sequence[bool], inputs: Sequence[Value]) -> list[Value]:
    """The inputs of a batched Scan. All of its state gets a batch axis, whether it had one or not.

    That axis is the last, so that the body's vector instructions run along it.
    """
    size = len(inputs[mapped.index(True)])
    state = range(1 + info.n_seqs, len(inputs) - info.n_non_seqs - info.n_nit_sot)
    moved = list(inputs)
    for i, value in enumerate(inputs):
        if mapped[i]:
            moved[i] = value.movedim(0, -1)
        elif i in state:
            moved[i] = value[..., None].expand(*value.shape, size)
    return moved


def batched_body(
    info: ScanInfo, body: Program, mapped: Sequence[bool], context: Context
) -> Program:
    """The body of a Scan whose inputs come from `batch_last`."""
    count = len(body.inputs)
    state = [True] * (count - info.n_seqs - info.n_non_seqs)
    varies = [*mapped[1 : 1 + info.n_seqs], *state, *mapped[len(mapped) - info.n_non_seqs :]]
    routine = body.runner.routine

    def step(*values: Value) -> list[torch.Tensor]:
        constants = dict(zip(routine.constants, values[count:], strict=True))
        first = [x.movedim(-1, 0) if v else x for x, v in zip(values, varies, strict=False)]
        results = transforms.vectorised(routine._replace(constants=constants).run, varies, first)
        return [forms.copy_of(result.movedim(0, -1)) for result in results]

    # The constants are inputs of the step, so that they are not copied into its code.
    constants = dict(enumerate(routine.constants.values(), count))
    end = count + len(constants)
    outputs = range(end, end + len(body.outputs))
    whole = Routine([Step(step, range(end), outputs, True)], range(count), outputs, constants)
    return Program(whole, context, (), gives_tensors=True)
