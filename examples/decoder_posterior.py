"""A posterior over the latent code of a trained decoder, sampled by PyMC.

An autoencoder learns two-number codes for 8x8 digits. Given the noisy top half of a new digit,
NUTS finds the codes that explain it, and their decodings fill in the bottom half.
Needs the extras `pymc` and `demo`, and matplotlib. Writes decoder_posterior.png.
"""

import numpy as np
import pymc as pm
import torch
from matplotlib import colormaps
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from torch import nn

import torchferry
from torchferry.pytensor import mode, wrap_torch

SEEN = 32  # pixels
NOISE = 0.3


def train(images):
    """An encoder and a decoder. The codes are roughly standard normal, and noise smooths them."""
    encoder = nn.Sequential(nn.Linear(64, 32), nn.Tanh(), nn.Linear(32, 2))
    decoder = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 64), nn.Sigmoid())
    optimizer = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], lr=0.01)
    for _ in range(600):
        codes = encoder(images)
        error = decoder(codes + 0.15 * torch.randn_like(codes)) - images
        optimizer.zero_grad()
        ((error / NOISE).square().sum() + codes.square().sum()).backward()
        optimizer.step()
    return encoder.eval(), decoder.eval()


def sample(decoder, top_half, start):
    with pm.Model():
        code = pm.Normal("code", shape=2, initval=start)
        image = pm.Deterministic("image", wrap_torch(decoder)(code))
        pm.Normal("seen", image[:SEEN], NOISE, observed=top_half)
        # The default backend works too. This mode compiles the decoder together with the model.
        options = {"nuts_sampler": "pymc", "compile_kwargs": {"mode": mode()}}
        options["init"] = "adapt_diag"  # The default would move `start` at random.
        return pm.sample(500, tune=500, chains=2, random_seed=0, progressbar=False, **options)


@torch.no_grad()
def mean_on_grid(decoder, top_half):
    """With only two unknowns, the posterior can also be summed on a grid, as a check."""
    grid = torch.cartesian_prod(*[torch.linspace(-4, 4, 200)] * 2)
    errors = (decoder(grid)[:, :SEEN] - torchferry.to_torch(top_half, dtype="float32")) / NOISE
    weights = torch.softmax(-(errors.square().sum(1) + grid.square().sum(1)) / 2, 0)
    return torchferry.to_numpy(weights @ grid)


def plot(codes, labels, truth, top_half, posterior):
    figure = Figure(figsize=(9, 4.5), layout="constrained")
    axes = figure.subplot_mosaic(
        [["codes", "truth", "seen"], ["codes", "mean", "spread"]], width_ratios=[2, 1, 1]
    )
    for digit in np.unique(labels):
        axes["codes"].scatter(*codes[labels == digit].T, s=8, alpha=0.4, label=f"digit {digit}")
    draws = posterior["code"].values.reshape(-1, 2)
    axes["codes"].scatter(*draws.T, s=2, color="black", alpha=0.4, label="posterior")
    axes["codes"].set(title="Latent codes", xlabel="code[0]", ylabel="code[1]")
    axes["codes"].legend(markerscale=2, fontsize="small")
    grays = colormaps["gray_r"].with_extremes(bad="lightsteelblue")
    images = posterior["image"].values.reshape(-1, 64)
    for name, title, pixels, top in [
        ("truth", "Held-out digit", truth, 1),
        ("seen", "Observed half, with noise", np.append(top_half, np.full(64 - SEEN, np.nan)), 1),
        ("mean", "Posterior mean", images.mean(0), 1),
        ("spread", "Posterior sd (0 to 0.25)", images.std(0), 0.25),
    ]:
        axes[name].imshow(pixels.reshape(8, 8), cmap=grays, vmin=0, vmax=top)
        axes[name].set(title=title, xticks=[], yticks=[])
    return figure


def main(path="decoder_posterior.png"):
    """Returns the posterior mean of the code, from the draws and from a grid."""
    torch.manual_seed(0)
    pixels, labels = load_digits(n_class=5, return_X_y=True)
    truth, images = pixels[0] / 16, torchferry.to_torch(pixels[5:] / 16, dtype="float32")
    encoder, decoder = train(images)
    top_half = np.random.default_rng(0).normal(truth[:SEEN], NOISE)
    # The posterior may have minor modes, so start at the training digit that fits best.
    codes, decoded = torchferry.to_numpy([encoder(images), decoder(encoder(images))])
    start = codes[np.square(decoded[:, :SEEN] - top_half).sum(1).argmin()]
    posterior = sample(decoder, top_half, start.astype(float)).posterior
    plot(codes, labels[5:], truth, top_half, posterior).savefig(path, dpi=100)

    sampled, exact = posterior["code"].values.mean((0, 1)), mean_on_grid(decoder, top_half)
    print(f"Posterior mean of the code: {sampled.round(2)}, and on a grid {exact.round(2)}.")
    return sampled, exact


if __name__ == "__main__":
    main()
