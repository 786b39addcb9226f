"""Moving a structure to and from a GPU, beside one transfer for each leaf."""

import numpy as np
import torch

import torchferry
from benchmarks.harness import Peer, compare

# What is moved: the number of arrays, the elements in each, and the target ratio.
WORK = [(200, 64, 3.0), (200, 16_384, None), (8, 4_000_000, None)]


def bench(count: int, size: int, target: float | None) -> None:
    random = np.random.default_rng(0)
    arrays = {f"x{i}": random.random(size, np.float32) for i in range(count)}
    tensors = {name: torch.from_numpy(array).cuda() for name, array in arrays.items()}
    work = f"{count} x {size:,} floats"

    # Every run ends with its data in place, so the clock needs no wait of its own.
    compare(
        f"{work} from the GPU",
        lambda: torchferry.to_numpy(tensors),
        {".cpu().numpy()": Peer(lambda: {k: t.cpu().numpy() for k, t in tensors.items()}, target)},
    )

    def one_by_one() -> dict[str, torch.Tensor]:
        return {name: torch.from_numpy(array).to("cuda") for name, array in arrays.items()}

    compare(
        f"{work} to the GPU",
        lambda: torchferry.to_torch(arrays, device="cuda"),
        {".to(device)": Peer(one_by_one, target)},
    )


def main() -> None:
    if not torch.cuda.is_available():
        print("devices: skipped, since there is no CUDA device")
        return
    for work in WORK:
        bench(*work)


if __name__ == "__main__":
    main()
