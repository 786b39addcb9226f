"""The PyTensor linker beside C, Numba, JAX and PyTensor's own torch linker.

Name the parts to run, or none for all: models, peers, sample, large, first.
Compiling takes minutes until the caches of the backends are warm.
"""

import logging
import os
import statistics
import subprocess
import sys
import tempfile
import warnings

import numpy as np
import pymc as pm
from pytensor.compile.mode import Mode

from benchmarks import pymc_models
from benchmarks.harness import Peer, Row, compare, report
from torchferry.pytensor import mode

COMPILED = mode(compile=True, fallback="raise")
C = Mode("cvm", "fast_run")


def evaluator(model, backend):
    """logp and its gradient at a fixed point, called as PyMC's NUTS calls it."""
    function = model.logp_dlogp_function(ravel_inputs=True, mode=backend)._pytensor_function
    function.trust_input = True
    start = np.concatenate([value.ravel() for value in model.initial_point().values()])
    point = start + np.random.default_rng(0).normal(0, 0.1, len(start))
    function(point)
    return lambda: function(point)


def assert_close(ours, theirs):
    for a, b in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-7, atol=1e-7)


def measure(work, model, peers):
    """`peers` maps a name to a backend and a target."""
    runs = {name: Peer(evaluator(model, m), target) for name, (m, target) in peers.items()}
    return compare(work, evaluator(model, COMPILED), runs, check=assert_close)


def models():
    times = []
    for name, build in pymc_models.CLASSIC.items():
        target = None if name == "scan_growth" else 1 / 2
        result = measure(f"logp + gradient, {name}", build(), {"C": (C, target)})
        if target:
            times.append((result["torchferry"], result["C"]))
    ours, theirs = map(statistics.geometric_mean, zip(*times, strict=True))
    report(Row("geometric mean, without Scan", "C", ours, theirs, 1 / 1.2))


def peers():
    others = {"Numba": ("NUMBA", None), "JAX": ("JAX", None)}
    upstream = {"PyTensor's torch linker": ("PYTORCH", 10)}
    measure("logp + gradient, eight_schools", pymc_models.eight_schools(), others | upstream)
    measure("logp + gradient, radon", pymc_models.radon(), others)


def sample():
    def seconds(gradient_mode, other_mode):
        with pymc_models.eight_schools():
            step = pm.NUTS(compile_kwargs={"mode": gradient_mode})
            step._logp_dlogp_func._pytensor_function(np.zeros(10))
            trace = pm.sample(
                chains=1,
                step=step,
                random_seed=1,
                progressbar=False,
                compute_convergence_checks=False,
                compile_kwargs={"mode": other_mode},
            )
        return trace.posterior.attrs["sampling_time"]

    rounds = [(seconds(COMPILED, mode()), seconds(C, C)) for _ in range(5)]
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    report(Row("pm.sample, eight_schools", "C", ours, theirs, 1 / 1.5))


def large():
    others = {"Numba": ("NUMBA", 1), "C": (C, None), "JAX": ("JAX", None)}
    measure("logistic regression, 100,000 x 50", pymc_models.logistic(100_000, 50), others)


FIRST_RESULT = """
import time, numpy as np, torchferry.pytensor
from pytensor.compile.mode import Mode
from benchmarks.pymc_models import eight_schools
model = eight_schools()
point = {{"mu": np.array(0.0), "tau_log__": np.array(0.0), "z": np.zeros(8)}}
start = time.perf_counter()
model.compile_fn([model.logp(), model.dlogp()], inputs=model.value_vars, mode={})(point)
print(time.perf_counter() - start)
"""


def first():
    def seconds(backend):
        with tempfile.TemporaryDirectory() as cache:
            cold = {"PYTENSOR_FLAGS": f"base_compiledir={cache}", "TORCHINDUCTOR_CACHE_DIR": cache}
            command = [sys.executable, "-W", "ignore", "-c", FIRST_RESULT.format(backend)]
            return float(subprocess.check_output(command, env=os.environ | cold))

    ours, theirs = seconds("'TORCHFERRY'"), seconds("Mode('cvm', 'fast_run')")
    report(Row("first result, cold caches", "C", ours, theirs, 1))


PARTS = {part.__name__: part for part in (models, peers, sample, large, first)}


def main(names=()):
    warnings.simplefilter("ignore")
    logging.getLogger("pymc").setLevel(logging.ERROR)
    for name in names or PARTS:
        PARTS[name]()


if __name__ == "__main__":
    main(sys.argv[1:])
