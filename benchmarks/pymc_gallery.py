"""Models of the kinds in PyMC's example gallery, on seeded synthetic data of the usual sizes."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.distributions.transforms import ordered

GALLERY = {}


def _listed(define):
    """Make `define(rng)`, which adds variables to the current model, a function that builds one."""

    def build():
        with pm.Model() as model:
            define(np.random.default_rng(0))
        return model

    GALLERY[define.__name__] = build
    return build


def _predictor(rng, rows, columns):
    """A linear predictor with normal priors, and true values for it."""
    design = rng.normal(size=(rows, columns))
    truth = design @ rng.normal(0, 0.5, columns) / np.sqrt(columns)
    return pm.Normal("intercept", 0, 2) + design @ pm.Normal("slopes", shape=columns), truth


@_listed
def censored_gamma(rng):
    eta, truth = _predictor(rng, 1000, 3)
    times = pm.Gamma.dist(pm.Gamma("shape", 4, 2), pt.exp(-eta))
    pm.Censored("y", times, None, 3, observed=rng.gamma(2, np.exp(truth)).clip(max=3))


@_listed
def censored_weibull(rng):
    eta, truth = _predictor(rng, 1000, 4)
    ends = rng.uniform(0.5, 3, 1000)
    times = pm.Weibull.dist(pm.Gamma("shape", 4, 2), pt.exp(eta))
    y = np.minimum(np.exp(truth) * rng.weibull(1.5, 1000), ends)
    pm.Censored("y", times, None, ends, observed=y)


@_listed
def tobit(rng):
    eta, truth = _predictor(rng, 1000, 3)
    latent = pm.Normal.dist(eta, pm.HalfNormal("sigma"))
    pm.Censored("y", latent, -1, 1, observed=rng.normal(truth).clip(-1, 1))


@_listed
def truncated_counts(rng):
    eta, truth = _predictor(rng, 500, 2)
    counts = pm.NegativeBinomial.dist(mu=pt.exp(eta), alpha=pm.Gamma("alpha", 4, 2))
    pm.Truncated("y", counts, lower=1, observed=1 + rng.poisson(np.exp(truth)))


@_listed
def piecewise_hazard(rng):
    exposure = rng.uniform(0.1, 3, (100, 30))
    effect = pt.exp(pm.Normal("effect") * rng.integers(0, 2, (100, 1)))
    baseline = pm.Gamma("baseline", 1, 10, shape=30)
    pm.Poisson("y", exposure * effect * baseline, observed=rng.poisson(0.05 * exposure))


@_listed
def ordered_probit(rng):
    design = rng.normal(size=(2000, 3))
    y = np.digitize(rng.normal(design @ [0.5, -0.3, 0.8]), [-1.5, -0.5, 0.5, 1.5])
    cuts = pm.Normal("cuts", np.linspace(-1.5, 1.5, 4), 2, transform=ordered)
    eta = design @ pm.Normal("slopes", shape=3)
    pm.OrderedProbit("y", eta=eta, cutpoints=cuts, observed=y, compute_p=False)


@_listed
def ordered_logistic(rng):
    design = rng.normal(size=(1000, 3))
    y = np.digitize(rng.logistic(design @ [0.5, -0.3, 0.8]), [-1.5, -0.5, 0.5, 1.5])
    cuts = pm.Normal("cuts", np.linspace(-1.5, 1.5, 4), 2, transform=ordered)
    eta = design @ pm.Normal("slopes", shape=3)
    pm.OrderedLogistic("y", eta=eta, cutpoints=cuts, observed=y, compute_p=False)


@_listed
def marginal_gp(rng):
    x = np.sort(rng.uniform(0, 10, 200))
    kernel = pm.HalfNormal("height") ** 2 * pm.gp.cov.Matern52(1, pm.Gamma("length", 2, 1))
    y = rng.normal(np.sin(x), 0.3)
    pm.gp.Marginal(cov_func=kernel).marginal_likelihood("y", x[:, None], y, pm.HalfNormal("sigma"))


@_listed
def latent_gp(rng):
    x = np.linspace(0, 10, 60)
    kernel = pm.HalfNormal("height") ** 2 * pm.gp.cov.Matern32(1, pm.Gamma("length", 2, 1))
    f = pm.gp.Latent(cov_func=kernel).prior("f", x[:, None])
    pm.Poisson("y", pt.exp(f), observed=rng.poisson(np.exp(np.sin(x))))


@_listed
def hilbert_space_gp(rng):
    x = np.sort(rng.uniform(0, 10, 1000))
    kernel = pm.HalfNormal("height") ** 2 * pm.gp.cov.Matern52(1, pm.Gamma("length", 2, 1))
    f = pm.gp.HSGP([40], c=1.5, cov_func=kernel).prior("f", x[:, None])
    pm.Normal("y", f, pm.HalfNormal("sigma"), observed=rng.normal(np.sin(x), 0.3))


@_listed
def normal_mixture(rng):
    mu = pm.Normal("mu", [-2, 0, 3], 2, transform=ordered)
    weights, sigma = pm.Dirichlet("weights", np.ones(3)), pm.Gamma("sigma", 2, 2, shape=3)
    pm.NormalMixture("y", weights, mu, sigma, observed=rng.normal(rng.choice([-2, 0, 3], 1000)))


@_listed
def dirichlet_process(rng):
    sticks = pm.Beta("sticks", 1, pm.Gamma("alpha", 1, 1), shape=15)
    weights = sticks * pt.concatenate([[1], pt.cumprod(1 - sticks)[:-1]])
    rates = pm.Poisson.dist(pm.Gamma("rates", 2, 0.2, shape=15))
    y = rng.poisson(rng.choice([2, 9, 25], 300))
    pm.Mixture("y", weights / weights.sum(), rates, observed=y)


@_listed
def zero_inflated(rng):
    eta, truth = _predictor(rng, 1000, 4)
    y = rng.negative_binomial(3, 3 / (3 + np.exp(1 + truth))) * (rng.random(1000) < 0.7)
    psi, alpha = pm.Beta("psi", 2, 2), pm.Gamma("alpha", 2, 0.5)
    pm.ZeroInflatedNegativeBinomial("y", psi, mu=pt.exp(eta), alpha=alpha, observed=y)


def _neighbours(side):
    line = np.eye(side, k=1, dtype=int) + np.eye(side, k=-1, dtype=int)
    return np.kron(line, np.eye(side, dtype=int)) + np.kron(np.eye(side, dtype=int), line)


@_listed
def besag_york_mollie(rng):
    smooth, rough = pm.ICAR("smooth", _neighbours(15)), pm.Normal("rough", shape=225)
    share, sigma = pm.Beta("share", 2, 2), pm.HalfNormal("sigma")
    risk = pm.Normal("mu") + sigma * (pt.sqrt(share) * smooth + pt.sqrt(1 - share) * rough)
    expected = rng.uniform(2, 20, 225)
    pm.Poisson("y", expected * pt.exp(risk), observed=rng.poisson(expected))


@_listed
def conditional_autoregression(rng):
    alpha, tau = pm.Beta("alpha", 2, 2), pm.Gamma("tau", 2, 2)
    risk = pm.CAR("risk", np.zeros(64), _neighbours(8), alpha, tau)
    pm.Poisson("y", pt.exp(pm.Normal("mu") + risk), observed=rng.poisson(3, 64))


@_listed
def stochastic_volatility(rng):
    step, start = pm.Exponential("step", 10), pm.Normal.dist(0, 1)
    volatility = pm.GaussianRandomWalk("volatility", sigma=step, init_dist=start, shape=1000)
    y = rng.standard_t(8, 1000) * np.exp(rng.normal(0, 0.05, 1000).cumsum())
    pm.StudentT("y", pm.Exponential("nu", 0.1), sigma=pt.exp(volatility), observed=y)


@_listed
def autoregression(rng):
    rho, sigma = pm.Normal("rho", 0, 0.5, shape=4), pm.HalfNormal("sigma")
    start, y = pm.Normal.dist(shape=3), np.convolve(rng.normal(size=500), [1, 0.6, 0.3], "same")
    pm.AR("y", rho, sigma, constant=True, init_dist=start, observed=y)


@_listed
def garch(rng):
    alpha, beta = pm.Uniform("alpha", 0, 0.5), pm.Uniform("beta", 0, 0.5)
    pm.GARCH11("y", pm.HalfNormal("omega"), alpha, beta, 1.0, observed=rng.normal(size=300))


@_listed
def hidden_markov(rng):
    y = rng.normal(np.repeat(rng.choice([-2.0, 0, 2], 20), 10), 0.7)
    moves = pt.log(pm.Dirichlet("moves", np.ones((3, 3))))
    mu = pm.Normal("mu", [-2, 0, 2], transform=ordered)
    emitted = pm.logp(pm.Normal.dist(mu, pm.HalfNormal("sigma")), y[:, None])
    forward = pytensor.scan(
        lambda emitted, last, moves: emitted + pt.logsumexp(last[:, None] + moves, axis=0),
        sequences=[emitted[1:]],
        outputs_info=[emitted[0]],
        non_sequences=[moves],
        return_updates=False,
    )
    pm.Potential("y", pt.logsumexp(forward[-1]))


@_listed
def varying_slopes(rng):
    group, x = rng.integers(0, 85, 900), rng.normal(size=900)
    factor, *_ = pm.LKJCholeskyCov("factor", n=2, eta=2, sd_dist=pm.Exponential.dist(1))
    effects = pm.Normal("mu", shape=2) + pm.Normal("z", shape=(85, 2)) @ factor.T
    y = rng.normal(rng.normal(1, 0.5, 85)[group] + rng.normal(-0.5, 0.3, 85)[group] * x, 0.7)
    pm.Normal("y", effects[group, 0] + effects[group, 1] * x, pm.HalfNormal("sigma"), observed=y)


@_listed
def item_response(rng):
    person, item = rng.integers(0, 200, 5000), rng.integers(0, 30, 5000)
    ability, difficulty = pm.Normal("ability", shape=200), pm.Normal("difficulty", shape=30)
    logit = pm.LogNormal("slope", 0, 0.5, shape=30)[item] * (ability[person] - difficulty[item])
    y = rng.logistic(rng.normal(size=200)[person] - rng.normal(size=30)[item]) > 0
    pm.Bernoulli("y", logit_p=logit, observed=y)


@_listed
def softmax_regression(rng):
    design = rng.normal(size=(1000, 6))
    p = pm.math.softmax(design @ pm.ZeroSumNormal("weights", shape=(6, 4)), axis=-1)
    pm.Categorical("y", p, observed=rng.gumbel(design @ rng.normal(size=(6, 4))).argmax(1))


@_listed
def horseshoe(rng):
    design = rng.normal(size=(2000, 200))
    scale = pm.HalfCauchy("overall", 0.1) * pm.HalfCauchy("local", 1, shape=200)
    mean, y = design @ (scale * pm.Normal("z", shape=200)), rng.normal(design[:, :5].sum(1))
    pm.Normal("y", mean, pm.HalfNormal("sigma"), observed=y)


@_listed
def beta_regression(rng):
    eta, _ = _predictor(rng, 1000, 5)
    mean, precision = pm.math.sigmoid(eta), pm.Gamma("precision", 4, 0.5)
    pm.Beta("y", mean * precision, (1 - mean) * precision, observed=rng.beta(3, 4, 1000))
