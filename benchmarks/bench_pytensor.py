"""The PyTensor linker beside C, Numba, JAX and PyTensor's own torch linker.

Name the parts to run, or none for all: models, scan, peers, sample, large, first.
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

from benchmarks import blas, pymc_models
from benchmarks.harness import Peer, Row, compare, report
from torchferry.pytensor import mode

COMPILED = mode(compile=True, fallback="raise")
C = Mode("cvm", "fast_run")
NUMBA = {"Numba": ("NUMBA", None)}


def evaluator(model, backend):
    """logp and its gradient at a fixed point, called as PyMC's NUTS calls it."""
    function = model.logp_dlogp_function(ravel_inputs=True, mode=backend)._pytensor_function
    function.trust_input = True
    start = np.concatenate([value.ravel() for value in model.initial_point().values()])
    point = start + np.random.default_rng(0).normal(0, 0.1, len(start))
    function(point)
    if backend == "JAX":
        # JAX returns before it has computed anything.
        return lambda: [result.block_until_ready() for result in function(point)]
    return lambda: function(point)


def assert_close(ours, theirs):
    for a, b in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-7, atol=1e-7)


def measure(work, model, peers):
    """`peers` maps a name to a backend and a target."""
    runs = {name: Peer(evaluator(model, m), target) for name, (m, target) in peers.items()}
    return compare(work, evaluator(model, COMPILED), runs, check=assert_close)


def models():
    times = [
        measure(f"logp + gradient, {name}", build(), {"C": (C, 1 / 2)} | NUMBA)
        for name, build in pymc_models.CLASSIC.items()
        if name != "scan_growth"
    ]
    mean = {name: statistics.geometric_mean(row[name] for row in times) for name in times[0]}
    for peer, target in (("C", 1 / 1.2), ("Numba", None)):
        report(Row("geometric mean, without Scan", peer, mean["torchferry"], mean[peer], target))


def scan():
    scalar = {"C": (C, 3)} | NUMBA
    other = {"C": (C, None)} | NUMBA
    measure("Scan + gradient, growth, 200 steps", pymc_models.scan_growth(200), scalar)
    measure("Scan + gradient, GARCH, 300 steps", pymc_models.garch(300), scalar)
    measure("Scan + gradient, growth, 25 steps", pymc_models.scan_growth(), other)
    measure("Scan + gradient, Kalman, 100 steps", pymc_models.kalman(), other)


def peers():
    others = NUMBA | {"JAX": ("JAX", None)}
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

    backends = [(COMPILED, mode()), (C, C), ("NUMBA", C)]
    rounds = [[seconds(*modes) for modes in backends] for _ in range(5)]
    ours, c, numba = map(statistics.median, zip(*rounds, strict=True))
    report(Row("pm.sample, eight_schools", "C", ours, c, 1 / 1.5))
    report(Row("pm.sample, eight_schools", "Numba", ours, numba, None))


def large():
    others = {"Numba": ("NUMBA", 1), "C": (C, None)}
    measure("logistic regression, 100,000 x 50", pymc_models.logistic(100_000, 50), others)


FIRST_RESULT = """
import time, numpy as np, torchferry.pytensor
from pytensor.compile.mode import Mode
from benchmarks.blas import link_c_backend
from benchmarks.pymc_models import eight_schools
link_c_backend()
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

    ours, c, numba = map(seconds, ["'TORCHFERRY'", "Mode('cvm', 'fast_run')", "'NUMBA'"])
    report(Row("first result, cold caches", "C", ours, c, 1))
    report(Row("first result, cold caches", "Numba", ours, numba, None))


PARTS = {part.__name__: part for part in (models, scan, peers, sample, large, first)}


def main(names=()):
    warnings.simplefilter("ignore")
    logging.getLogger("pymc").setLevel(logging.ERROR)
    blas.link_c_backend()
    for name in names or PARTS:
        PARTS[name]()


if __name__ == "__main__":
    main(sys.argv[1:])
