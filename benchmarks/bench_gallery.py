"""Models of the kinds that people fit with PyMC: their gradients, and sampling them with nutpie.

Name the parts to run, or none for all: models, lkj, large, chains, nutpie_models, network.
Name models of the gallery to run only those in the first part. Compiling takes many minutes until
the caches of the backends are warm.
"""

import statistics
import sys
import time

import arviz
import numpy as np
import nutpie
import pymc as pm
import torch

from benchmarks import pymc_models
from benchmarks.bench_pymc import points, prepare
from benchmarks.bench_pytensor import C, measure
from benchmarks.harness import Peer, Row, compare, report
from benchmarks.pymc_gallery import GALLERY
from torchferry.pymc import LogDensity
from torchferry.pytensor import wrap_torch

OVER_C = {"censored_gamma": 1.5, "ordered_probit": 1.5}
SAMPLED = ("tobit", "ordered_logistic", "normal_mixture", "zero_inflated", "varying_slopes")


def models(names=GALLERY):
    rows = [
        measure(name, GALLERY[name](), {"C": (C, OVER_C.get(name, 1)), "Numba": ("NUMBA", None)})
        for name in names
    ]
    worst = min(rows, key=lambda row: row["C"] / row["torchferry"])
    report(Row(f"the worst of {len(rows)} models", "C", worst["torchferry"], worst["C"], 1))
    mean = {name: statistics.geometric_mean(row[name] for row in rows) for name in rows[0]}
    for peer, target in (("C", None), ("Numba", 1.3)):
        report(Row("their geometric mean", peer, mean["torchferry"], mean[peer], target))


def lkj():
    measure("an LKJ prior", pymc_models.lkj(), {"Numba": ("NUMBA", 0.7)})


def large():
    model = pymc_models.logistic(100_000, 50)
    measure("logistic regression, 100,000 x 50", model, {"JAX": ("JAX", 1)})


def chains():
    density = LogDensity(GALLERY["hidden_markov"](), compile=True)
    x = points(density, 64)

    def one_by_one():
        return tuple(map(torch.stack, zip(*map(density.value_and_grad, x), strict=True)))

    compare(
        "64 chains of a hidden Markov model",
        lambda: density.value_and_grad(x),
        {"a loop of single calls": Peer(one_by_one, 1)},
        check=torch.testing.assert_close,
    )


def seconds_per_sample(trace, seconds, model):
    """The time for one effective sample of the free variable that has the fewest."""
    sizes = arviz.ess(trace, var_names=[variable.name for variable in model.free_RVs])
    return seconds / min(float(sizes[name].min()) for name in sizes.data_vars)


def with_nutpie(compiled, model, **options):
    """Compiling is not timed, and warmup is."""
    start = time.perf_counter()
    trace = nutpie.sample(compiled, seed=1, progress_bar=False, **options)
    return seconds_per_sample(trace, time.perf_counter() - start, model)


def nutpie_models():
    rows = {1: [], 2: []}
    for name in SAMPLED:
        model = GALLERY[name]()
        both = LogDensity(model).to_nutpie(), nutpie.compile_pymc_model(model, backend="numba")
        for cores, found in rows.items():
            times = [with_nutpie(c, model, chains=2, cores=cores, tune=400) for c in both]
            found.append(Row(f"an effective sample, {name}, cores={cores}", "Numba", *times, None))
            report(found[-1])
    for cores, found in rows.items():
        median = sorted(found, key=lambda row: row.theirs / row.ours)[len(found) // 2]
        report(median._replace(work=f"the median of those, cores={cores}", target=1))


def network():
    torch.manual_seed(0)
    layers = [torch.nn.Linear(8, 64), torch.nn.Tanh(), torch.nn.Linear(64, 64)]
    decoder = torch.nn.Sequential(*layers).double()
    seen = np.random.default_rng(0).normal(decoder(torch.randn(8).double()).detach().numpy(), 0.1)
    with pm.Model() as model:
        pm.Normal("y", wrap_torch(decoder)(pm.Normal("code", shape=8)), 0.1, observed=seen)
        options = {"chains": 2, "cores": 1, "tune": 1000, "draws": 1000}
        trace = pm.sample(**options, nuts_sampler="pymc", random_seed=1, progressbar=False)
    theirs = seconds_per_sample(trace, trace.posterior.attrs["sampling_time"], model)
    ours = with_nutpie(LogDensity(model).to_nutpie(), model, **options)
    report(Row("an effective sample, a torch network", "pm.sample", ours, theirs, 5))


PARTS = {part.__name__: part for part in (models, lkj, large, chains, nutpie_models, network)}


def main(names=()):
    prepare()
    if chosen := [name for name in names if name in GALLERY]:
        models(chosen)
    for name in names or PARTS:
        if name not in GALLERY:
            PARTS[name]()


if __name__ == "__main__":
    main(sys.argv[1:])
