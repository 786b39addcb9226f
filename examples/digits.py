"""Train a small model on scikit-learn's digits, with every crossing made by torchferry."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from sklearn.datasets import load_digits
from sklearn.metrics import accuracy_score
from sklearn.model_selection import train_test_split
from torch.utils.data import DataLoader, default_collate

import torchferry


def compared(name: str, ours: Callable[[], Any], plain: Callable[[], Any], turns: int = 50) -> Any:
    """Print our time beside plain PyTorch's, and return our result.

    The two take turns, and each keeps its best time, so other work on the machine favours neither.
    """
    best = {ours: float("inf"), plain: float("inf")}
    for run in [ours, ours, plain, plain] * turns:  # the second call finds the caches warm
        start = time.perf_counter()
        run()
        best[run] = min(best[run], (time.perf_counter() - start) * 1e3)
    print(
        f"{name:<48}{best[ours]:>9.3f} ms{best[plain]:>12.3f} ms{best[plain] / best[ours]:>8.1f}x"
    )
    return ours()


def epoch(records: list[Any], collate_fn: Callable[[Any], Any]) -> Callable[[], int]:
    """A function that runs one shuffled epoch over `records`, with two worker processes."""
    loader = DataLoader(
        records, 64, shuffle=True, num_workers=2, persistent_workers=True, collate_fn=collate_fn
    )
    return lambda: sum(int(batch["digit"].sum()) for batch in loader)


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

    print(f"{'':<48}{'torchferry':>12}{'plain PyTorch':>15}")
    total = compared(
        f"a DataLoader epoch: {5 * len(records)} records, 2 workers",
        epoch(5 * records, torchferry.collate),
        epoch(5 * records, default_collate),
        turns=3,
    )
    assert total == 5 * seen_digits.sum()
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
        "to_numpy: bfloat16 predictions, as float32",
        lambda: torchferry.to_numpy(logits, dtype={"bfloat16": "float32"}),
        lambda: logits.detach().float().numpy(),
    )
    accuracy = accuracy_score(unseen_digits, np.argmax(scores, axis=1))
    print(f"\naccuracy on {len(rows)} unseen digits: {accuracy:.3f}")
    return float(accuracy)


if __name__ == "__main__":
    main()
