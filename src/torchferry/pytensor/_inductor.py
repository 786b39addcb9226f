"""Compiling steps with Inductor, for one layout of their inputs."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from torchferry._compat import inductor as compat_inductor
from torchferry.pytensor import _checks, _tensors
from torchferry.pytensor._decompositions import decompositions
from torchferry.pytensor._folding import fold_constants, inline_numbers
from torchferry.pytensor._steps import Step, run_steps

# Threads meet after every loop, which on a busy machine takes milliseconds. They are used only
# if some result has this many elements. BLAS decides for itself.
_PARALLEL_SIZE = 2**18


class Compiled:
    """Steps as native code. The caller guards the layout of the inputs.

    `inputs` and `outputs` hold the values of one eager run. The code is tried on them
    before it is trusted.
    """

    def __init__(
        self,
        steps: Sequence[Step],
        constants: Mapping[int, Any],
        inputs: Mapping[int, Any],
        outputs: Mapping[int, Any],
        device: torch.device,
    ) -> None:
        known = {**constants, **inputs}
        fed = _tensor_slots(inputs)
        # Data goes in as arguments, so that it is neither hashed nor copied into the code.
        bound = [slot for slot in _tensor_slots(constants) if constants[slot].numel() != 1]
        produced = _tensor_slots(outputs)

        def traced(*tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
            slots = {**known, **dict(zip(fed + bound, tensors, strict=False))}
            with _checks.deferred() as checks:
                run_steps(steps, slots)
            results = [_tensors.copy_of(slots[slot]) for slot in produced]
            if checks:
                results.append(functools.reduce(torch.logical_and, [c.holds for c in checks]))
            return tuple(results)

        data = [constants[slot] for slot in bound]
        if not fed and not bound:
            # Inductor finds its tracing state through an input.
            data = [torch.zeros((), device=device)]
        self.code, self.bound = _compile(traced, [inputs[slot] for slot in fed], data)
        self.tensor_count = len(produced)
        self._fed = [i for i, slot in enumerate(inputs) if slot in fed]
        self._produced = [i for i, slot in enumerate(outputs) if slot in produced]
        # Host results follow from the guarded layout alone.
        self._template = [None if slot in produced else outputs[slot] for slot in outputs]
        _verify(self(list(inputs.values())), list(outputs.values()))

    def __call__(self, values: Sequence[Any]) -> list[Any] | None:
        """The outputs, or None if a check on values failed."""
        tensors = self.code([values[i] for i in self._fed] + self.bound)
        if len(tensors) > self.tensor_count and not tensors[-1]:
            return None
        results = self._template.copy()
        for i, tensor in zip(self._produced, tensors, strict=False):
            results[i] = tensor
        return results


def _tensor_slots(values: Mapping[int, Any]) -> list[int]:
    return [slot for slot, value in values.items() if isinstance(value, torch.Tensor)]


def _compile(
    fn: Callable[..., Any], examples: list[torch.Tensor], constants: list[torch.Tensor]
) -> tuple[Callable[[list[torch.Tensor]], Sequence[torch.Tensor]], list[torch.Tensor]]:
    """Code for ``fn(*examples, *constants)``, and the constants that it takes in their place."""

    def trace(fn: Callable[..., Any], inputs: list[torch.Tensor]) -> torch.fx.GraphModule:
        # New objects, since one tensor given twice would be traced as one input.
        module = compat_inductor.trace_without_data(
            fn, [x.detach() for x in inputs], decompositions()
        )
        module.graph.eliminate_dead_code()
        module.recompile()
        return module

    with warnings.catch_warnings(), torch.inference_mode(False), torch.no_grad():
        # The compiler's own deprecations are nothing that our caller can act on.
        warnings.simplefilter("ignore")
        module = trace(fn, examples + constants)
        inline_numbers(module)
        folded = fold_constants(module, constants)
        # Again, since Inductor reads what tracing notes on each node.
        module = trace(module, examples + folded)
        return compat_inductor.inductor_compile(module, _options(module)), folded


def _options(graph: torch.fx.GraphModule) -> dict[str, Any]:
    values = [
        node.meta.get("val")
        for node in graph.graph.nodes
        if node.op == "call_function" and not getattr(node.target, "is_view", False)
    ]
    largest = max((value.numel() for value in values if isinstance(value, torch.Tensor)), default=0)
    parallel = largest >= _PARALLEL_SIZE and torch.get_num_threads() > 1
    return {
        # A pool of compile workers does not survive the fork that starts a PyMC chain.
        "compile_threads": 1,
        # Nor does OpenMP's, so the code must obey a child that has asked for one thread.
        "cpp.dynamic_threads": parallel,
        "cpp.threads": -1 if parallel else 1,
        "size_asserts": False,
        "alignment_asserts": False,
        # Its patterns are for neural networks, and take seconds to load.
        "pattern_matcher": False,
    }


def _verify(results: Sequence[Any] | None, expected: Sequence[Any]) -> None:
    if results is None:
        raise RuntimeError("compiled code failed a check that eager code passed.")
    for result, reference in zip(results, expected, strict=True):
        if not isinstance(reference, torch.Tensor):
            continue
        rtol = atol = 0.0
        if reference.is_floating_point() and reference.numel():
            # Loose, since sums are taken in another order. This looks for gross faults.
            rtol = torch.finfo(reference.dtype).eps ** 0.25
            atol = rtol * max(1.0, reference.nan_to_num(0, 0, 0).abs().max().item())
        torch.testing.assert_close(result, reference, rtol=rtol, atol=atol, equal_nan=True)
