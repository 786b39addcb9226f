"""PyMC models as torch functions, and pm.sample on a model with a Scan.

Name the parts to run, or none for all: chains, backward, kalman.
"""

import logging
import os
import subprocess
import sys
import tempfile
import time
import warnings
from importlib.util import find_spec

import jax
import numpy as np
import pymc as pm
import torch
from pymc.sampling.jax import get_jaxified_graph
from pytensor.compile.mode import Mode

from benchmarks import pymc_models
from benchmarks.blas import link_c_backend
from benchmarks.harness import Peer, Row, compare, report
from torchferry.pymc import LogDensity
from torchferry.pytensor import mode

MODELS = {"eight_schools": pymc_models.eight_schools, "radon": pymc_models.radon}


def points(density, *batch):
    noise = np.random.default_rng(0).normal(0, 0.1, (*batch, density.size))
    return density.initial_point() + torch.tensor(noise)


def assert_close(ours, theirs):
    for a, b in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(np.asarray(a), np.asarray(b), rtol=1e-7, atol=1e-7)


def with_numba(model):
    """logp and its gradient at one point, called as PyMC's NUTS calls it."""
    function = model.logp_dlogp_function(ravel_inputs=True, mode="NUMBA")._pytensor_function
    function.trust_input = True
    return function


def with_jax(model):
    """logp and its gradient for a batch of points, as PyMC's JAX samplers get them."""
    (logp,), flat = pm.pytensorf.join_nonshared_inputs(
        model.initial_point(), [model.logp()], model.value_vars
    )
    function = get_jaxified_graph([flat], [logp])
    return jax.jit(jax.vmap(jax.value_and_grad(lambda x: function(x)[0])))


def measure_chains(name, model):
    density, batched, single = LogDensity(model, compile=True), with_jax(model), with_numba(model)
    x = points(density, 64)
    on_jax, rows = jax.numpy.asarray(x.numpy()), list(x.numpy())
    peers = {
        "JAX jit(vmap)": Peer(lambda: jax.block_until_ready(batched(on_jax)), 1.5),
        "Numba, in a loop": Peer(lambda: zip(*map(single, rows), strict=True)),
    }
    work = f"value_and_grad, 64 chains, {name}"
    compare(work, lambda: density.value_and_grad(x), peers, check=assert_close)


def chains():
    for name, build in MODELS.items():
        measure_chains(name, build())


def measure_backward(name, model):
    density, single = LogDensity(model, compile=True), with_numba(model)
    x = points(density).requires_grad_()
    array = x.detach().numpy()
    start = {key: torch.tensor(value) for key, value in model.initial_point().items()}
    parts = x.detach().split([value.numel() for value in start.values()])
    point = {
        key: part.reshape(value.shape).requires_grad_()
        for (key, value), part in zip(start.items(), parts, strict=True)
    }

    def with_backward(function, argument, leaves):
        def run():
            for leaf in leaves:
                leaf.grad = None
            value = function(argument)
            value.backward()
            return value.detach(), *[leaf.grad for leaf in leaves]

        return run

    def linked(compile):
        logp = model.compile_logp(mode=mode(coerce_to_numpy=False, compile=compile))
        return with_backward(logp, point, list(point.values()))

    def check(*results):
        assert_close(*([value, np.hstack(gradients)] for value, *gradients in results))

    peers = {"our eager path": Peer(linked(False), 5), "Numba": Peer(lambda: single(array))}
    compare(f"LogDensity, backward, {name}", with_backward(density, x, [x]), peers, check=check)
    compare(f"compile_logp, backward, {name}", linked(True), peers, check=check)


def backward():
    for name, build in MODELS.items():
        measure_backward(name, build())


def sample_kalman(backend):
    """Print the seconds that pm.sample takes, and the posterior mean of the noise."""
    modes = {"torchferry": mode(), "C": Mode("cvm", "fast_run"), "Numba": "NUMBA"}
    options = {"nuts_sampler": "nutpie"}
    if backend != "nutpie":
        options = {"nuts_sampler": "pymc", "compile_kwargs": {"mode": modes[backend]}}
    with pymc_models.kalman():
        start = time.perf_counter()
        trace = pm.sample(
            chains=2,
            cores=1,
            random_seed=1,
            progressbar=False,
            compute_convergence_checks=False,
            **options,
        )
    print(time.perf_counter() - start, float(trace.posterior["sigma"][..., 2].mean()))


def kalman():
    def run(backend, cache):
        code = f"from benchmarks.bench_pymc import *; prepare(); sample_kalman({backend!r})"
        caches = {"PYTENSOR_FLAGS": f"base_compiledir={cache}", "TORCHINDUCTOR_CACHE_DIR": cache}
        command = [sys.executable, "-W", "ignore", "-c", code]
        return list(map(float, subprocess.check_output(command, env=os.environ | caches).split()))

    def cold_and_warm(backend):
        with tempfile.TemporaryDirectory() as cache:
            return run(backend, cache), run(backend, cache)

    targets = {"C": 1, "Numba": None} | ({"nutpie": None} if find_spec("nutpie") else {})
    ours = cold_and_warm("torchferry")
    for peer, target in targets.items():
        for caches, a, b in zip(("cold", "warm"), ours, cold_and_warm(peer), strict=True):
            np.testing.assert_allclose(a[1], b[1], atol=0.02)
            report(Row(f"pm.sample, Kalman filter, {caches} caches", peer, a[0], b[0], target))


PARTS = {part.__name__: part for part in (chains, backward, kalman)}


def prepare():
    warnings.simplefilter("ignore")
    logging.getLogger("pymc").setLevel(logging.ERROR)
    link_c_backend()


def main(names=()):
    prepare()
    for name in names or PARTS:
        PARTS[name]()


if __name__ == "__main__":
    main(sys.argv[1:])
