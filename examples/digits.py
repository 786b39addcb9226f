"""Train a small model on scikit-learn's digits, with every crossing made by torchferry."""

import timeit
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from sklearn.datasets import load_digits
from sklearn.metrics import accuracy_score
from sklearn.model_selection import train_test_split
from torch.utils.data import DataLoader, default_collate

import torchferry


def compared(name: str, ours: Callable[[], Any], plain: Callable[[], Any]) -> Any:
    """Print the time of our conversion beside plain PyTorch's, and return our result."""
    times = [min(timeit.repeat(run, number=5, repeat=7)) / 5 * 1e6 for run in (ours, plain)]
    print(f"{name:<44}{times[0]:>9.1f} us{times[1]:>12.1f} us{times[1] / times[0]:>8.1f}x")
    return ours()


def train(loader: DataLoader[Any]) -> torch.nn.Module:
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for _ in range(20):
        for batch in loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(batch["pixels"]), batch["digit"]).backward()
            optimizer.step()
    return model


def main() -> float:
    torch.manual_seed(0)
    digits = load_digits(as_frame=True)
    pixels = (digits.data / 16).astype("float32")
    seen, unseen, seen_digits, unseen_digits = train_test_split(
        pixels, digits.target, random_state=0
    )
    records = [
        {"pixels": row, "digit": digit}
        for row, digit in zip(seen.to_numpy().copy(), seen_digits.tolist(), strict=True)
    ]
    rows = unseen.to_numpy().tolist()

    print(f"{'':<44}{'torchferry':>12}{'plain PyTorch':>15}")
    compared(
        f"collate: {len(records)} records",
        lambda: torchferry.collate(records),
        lambda: default_collate(records),
    )
    inputs = compared(
        f"tensor: {len(rows)} lists of 64 floats",
        lambda: torchferry.tensor(rows),
        lambda: torch.tensor(rows),
    )
    assert torch.equal(inputs, torchferry.tensor(unseen))
    columns = compared(
        f"to_torch: a DataFrame of {unseen.shape[1]} columns",
        lambda: torchferry.to_torch(unseen),
        lambda: {name: torch.tensor(column.to_numpy()) for name, column in unseen.items()},
    )
    assert torch.equal(inputs, torch.stack(list(columns.values()), dim=1))

    model = train(DataLoader(records, batch_size=64, shuffle=True, collate_fn=torchferry.collate))
    logits = model.bfloat16()(inputs.bfloat16())
    scores = compared(
        "to_numpy: bfloat16 predictions",
        lambda: torchferry.to_numpy(logits),
        lambda: logits.detach().float().numpy(),
    )
    accuracy = accuracy_score(unseen_digits, np.argmax(scores, axis=1))
    print(f"\naccuracy on {len(rows)} unseen digits: {accuracy:.3f} (scores are {scores.dtype})")
    return float(accuracy)


if __name__ == "__main__":
    main()
