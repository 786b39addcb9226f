"""PyMC models on seeded synthetic data, for the linker's tests and benchmarks."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt


def eight_schools():
    rng = np.random.default_rng(1)
    se = rng.uniform(9, 18, 8)
    y = rng.normal(rng.normal(5, 4, 8), se)
    with pm.Model() as m:
        mu = pm.Normal("mu", 0, 5)
        tau = pm.HalfCauchy("tau", 5)
        z = pm.Normal("z", 0, 1, shape=8)
        pm.Normal("y", pm.Deterministic("theta", mu + tau * z), se, observed=y)
    return m


def linear():
    rng = np.random.default_rng(2)
    X = rng.normal(size=(100, 3))
    y = 1 + X @ [0.5, -1, 2] + rng.normal(0, 0.7, 100)
    with pm.Model() as m:
        Xd = pm.Data("X", X)
        a = pm.Normal("a", 0, 5)
        b = pm.Normal("b", 0, 5, shape=3)
        pm.Normal("y", a + Xd @ b, pm.HalfNormal("sigma", 2), observed=y)
    return m


def logistic(n=200, k=4):
    rng = np.random.default_rng(3)
    X = rng.normal(size=(n, k))
    y = rng.random(n) < 1 / (1 + np.exp(-X @ rng.normal(size=k) / np.sqrt(k)))
    with pm.Model() as m:
        a = pm.Normal("a", 0, 2)
        b = pm.Normal("b", 0, 2, shape=k)
        pm.Bernoulli("y", logit_p=a + pt.dot(X, b), observed=y.astype("int64"))
    return m


def radon():
    rng = np.random.default_rng(4)
    county, floor = rng.integers(0, 12, 150), rng.integers(0, 2, 150)
    y = rng.normal(1.5, 0.3, 12)[county] - 0.6 * floor + rng.normal(0, 0.7, 150)
    with pm.Model() as m:
        mu = pm.Normal("mu", 0, 5)
        sd = pm.Exponential("sd", 1)
        a = mu + sd * pm.Normal("z", 0, 1, shape=12)
        b = pm.Normal("b", 0, 5)
        pm.Normal("y", a[county] + b * floor, pm.Exponential("sigma", 1), observed=y)
    return m


def negbin():
    rng = np.random.default_rng(6)
    x = rng.normal(size=120)
    y = rng.negative_binomial(3, 3 / (3 + np.exp(1 + 0.5 * x)))
    with pm.Model() as m:
        a, b = pm.Normal("a", 0, 2), pm.Normal("b", 0, 2)
        pm.NegativeBinomial(
            "y", mu=pt.exp(a + b * x), alpha=pm.Exponential("alpha", 0.5), observed=y
        )
    return m


def lkj():
    rng = np.random.default_rng(8)
    y = rng.multivariate_normal([0, 1, -1], [[1, 0.5, 0], [0.5, 2, 0.3], [0, 0.3, 1]], 60)
    with pm.Model() as m:
        chol, _, _ = pm.LKJCholeskyCov("L", n=3, eta=2, sd_dist=pm.Exponential.dist(1.0))
        pm.MvNormal("y", pm.Normal("mu", 0, 3, shape=3), chol=chol, observed=y)
    return m


def scan_growth(steps=25):
    """Discrete logistic growth, unrolled by scan."""
    rng = np.random.default_rng(11)
    x, xs = 0.1, []
    for _ in range(steps):
        x += 0.3 * x * (1 - x / 2)
        xs.append(x)
    y = rng.normal(xs, 0.1)
    with pm.Model() as m:
        r, K = pm.Beta("r", 2, 4), pm.LogNormal("K", 0.5, 0.3)
        path = pytensor.scan(
            lambda x, r, K: x + r * x * (1 - x / K),
            outputs_info=[pt.constant(0.1, dtype="float64")],
            non_sequences=[r, K],
            n_steps=steps,
            return_updates=False,
        )
        pm.Normal("y", path, pm.HalfNormal("sigma", 0.5), observed=y)
    return m


def ordinal():
    rng = np.random.default_rng(12)
    x = rng.normal(size=120)
    y = np.digitize(1.2 * x + rng.logistic(size=120), [-1, 0.3, 1.5])
    with pm.Model() as m:
        b = pm.Normal("b", 0, 2)
        c = pm.Normal(
            "c",
            [-1, 0, 1],
            2,
            shape=3,
            transform=pm.distributions.transforms.ordered,
            initval=np.array([-1.0, 0, 1]),
        )
        pm.OrderedLogistic("y", eta=b * x, cutpoints=c, observed=y, compute_p=False)
    return m


def mixture():
    rng = np.random.default_rng(13)
    y = rng.normal(rng.choice([-2, 0, 3], 90), 0.6)
    with pm.Model() as m:
        w = pm.Dirichlet("w", np.ones(3))
        mu = pm.Normal("mu", [-2, 0, 2], 2)
        pm.NormalMixture("y", w, mu, pm.Gamma("sigma", 2, 2, shape=3), observed=y)
    return m


def gaussian_process():
    rng = np.random.default_rng(14)
    x = np.sort(rng.uniform(0, 5, 25))
    with pm.Model() as m:
        length, height = pm.InverseGamma("length", 3, 3), pm.HalfNormal("height", 2)
        gp = pm.gp.Marginal(cov_func=height**2 * pm.gp.cov.Matern52(1, length))
        y = np.sin(x) + rng.normal(0, 0.2, 25)
        gp.marginal_likelihood("y", x[:, None], y, sigma=pm.HalfNormal("sigma", 1))
    return m


def time_series():
    rng = np.random.default_rng(15)
    y = rng.normal(size=40)
    with pm.Model() as m:
        start = pm.Normal.dist(0, 1)
        step = pm.Exponential("step", 5)
        volatility = pm.GaussianRandomWalk("h", sigma=step, init_dist=start, shape=40)
        pm.StudentT("returns", nu=pm.Gamma("nu", 2, 0.1), sigma=pt.exp(volatility), observed=y)
        rho = pm.Uniform("rho", -1, 1, shape=3)
        pm.AR("ar", rho, constant=True, init_dist=pm.Normal.dist(shape=2), observed=y)
    return m


def garch(steps=20):
    y = np.random.default_rng(16).normal(size=steps)
    with pm.Model() as m:
        alpha, beta = pm.Uniform("alpha", 0, 0.5), pm.Uniform("beta", 0, 0.5)
        pm.GARCH11("y", pm.HalfNormal("omega"), alpha, beta, initial_vol=1.0, observed=y)
    return m


def kalman(steps=100):
    """A local linear trend, with its level and slope integrated out by a Kalman filter."""
    rng = np.random.default_rng(24)
    slope = rng.normal(0, 0.1, steps).cumsum()
    y = (slope + rng.normal(0, 0.3, steps)).cumsum() + rng.normal(0, 0.5, steps)
    transition = np.array([[1.0, 1.0], [0.0, 1.0]])

    def step(y, mean, covariance, drift, noise):
        error, variance = y - mean[0], covariance[0, 0] + noise
        gain = covariance[:, 0] / variance
        mean = transition @ (mean + gain * error)
        covariance = covariance - pt.outer(gain, gain) * variance
        covariance = transition @ covariance @ transition.T + drift
        return mean, covariance, -(pt.log(2 * np.pi * variance) + error**2 / variance) / 2

    with pm.Model() as m:
        sigma = pm.HalfNormal("sigma", 1, shape=3)
        *_, likelihoods = pytensor.scan(
            step,
            sequences=[pt.constant(y)],
            outputs_info=[pt.zeros(2), pt.eye(2), None],
            non_sequences=[pt.diag(sigma[:2] ** 2), sigma[2] ** 2],
            return_updates=False,
        )
        pm.Potential("y", likelihoods.sum())
    return m


def categories():
    rng = np.random.default_rng(17)
    X = rng.normal(size=(30, 2))
    counts = rng.multinomial(12, [0.2, 0.5, 0.3], 8)
    with pm.Model() as m:
        weights = pm.ZeroSumNormal("weights", shape=(2, 3))
        p = pm.math.softmax(X @ weights, axis=-1)
        pm.Categorical("label", p=p, observed=rng.integers(0, 3, 30))
        share = pm.Dirichlet("share", np.ones(3))
        pm.Multinomial("counts", 12, share, observed=counts)
        pm.DirichletMultinomial("spread", 12, share * pm.LogNormal("scale"), observed=counts)
    return m


def censored():
    rng = np.random.default_rng(18)
    y = np.clip(rng.gamma(2, 0.8, 30), 0.5, 3)
    with pm.Model() as m:
        mu, sigma = pm.Normal("mu", 1), pm.HalfNormal("sigma")
        shape = pm.Gamma("shape", 4, 2)
        pm.Censored("normal", pm.Normal.dist(mu, sigma), 0.5, 3, observed=y)
        pm.Censored("weibull", pm.Weibull.dist(shape, sigma), None, 3, observed=y)
        pm.TruncatedNormal("bounded", mu, sigma, lower=0, upper=4, observed=y)
    return m


def truncated():
    """Its gradient holds PyTensor's scalar loops."""
    y = np.random.default_rng(19).uniform(0.5, 3, 20)
    with pm.Model() as m:
        shape, rate = pm.Gamma("shape", 4, 2), pm.HalfNormal("rate")
        pm.Truncated("gamma", pm.Gamma.dist(shape, rate), upper=3.5, observed=y)
        pm.Truncated("student", pm.StudentT.dist(shape + 1, mu=rate), lower=0.25, observed=y)
    return m


def counts():
    rng = np.random.default_rng(20)
    y = rng.poisson(2, 40) * rng.integers(0, 2, 40)
    with pm.Model() as m:
        p, rate = pm.Beta("p", 2, 2), pm.Gamma("rate", 2, 1)
        pm.Binomial("binomial", 12, p, observed=y)
        pm.BetaBinomial("overdispersed", n=12, alpha=rate, beta=2, observed=y)
        pm.ZeroInflatedPoisson("inflated", p, rate, observed=y)
        pm.HurdlePoisson("hurdle", p, rate, observed=y)
        pm.Geometric("waits", p, observed=y + 1)
    return m


def change_point():
    y = np.random.default_rng(21).poisson(np.repeat([4, 1], 15))
    with pm.Model() as m:
        day = pm.DiscreteUniform("day", 0, 29)
        rates = pm.Exponential("rates", 0.5, shape=2)
        pm.Poisson("y", rates[(np.arange(30) > day).astype("int64")], observed=y)
    return m


def skewed():
    y = np.random.default_rng(22).uniform(0.1, 0.9, 25)
    grid = np.linspace(-4, 4, 17)
    with pm.Model() as m:
        mu = pm.Interpolated("mu", grid, np.exp(-np.abs(grid)))
        scale = pm.HalfStudentT("scale", 4, 1)
        pm.SkewNormal("skew", mu=mu, sigma=scale, alpha=pm.Laplace("alpha", 0.3, 1), observed=y)
        pm.VonMises("angle", mu, scale, observed=y)
        pm.Rice("rice", nu=pt.exp(mu), sigma=scale, observed=y)
        pm.ExGaussian("delay", mu=mu, sigma=scale, nu=1.5, observed=y)
        pm.Kumaraswamy("ratio", scale, 2, observed=y)
    return m


def correlated_groups():
    rng = np.random.default_rng(23)
    with pm.Model() as m:
        spread = pm.HalfNormal("spread", shape=(4, 2))
        covariance = spread[:, :, None] * spread[:, None, :] * np.array([[1, 0.4], [0.4, 1]])
        mu = pm.MvStudentT("mu", nu=5, scale=np.eye(2), shape=(4, 2))
        pm.MvNormal("y", mu, covariance, observed=rng.normal(size=(6, 4, 2)))
    return m


CLASSIC = {
    f.__name__: f
    for f in (eight_schools, linear, logistic, radon, negbin, lkj, scan_growth, ordinal)
}
MODELS = CLASSIC | {
    f.__name__: f
    for f in (
        mixture,
        gaussian_process,
        time_series,
        garch,
        categories,
        censored,
        truncated,
        counts,
        change_point,
        skewed,
        correlated_groups,
    )
}
