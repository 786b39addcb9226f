"""Draws docs/benchmarks.svg from the rows of docs/benchmarks.md whose ratio is in bold."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parent.parent / "docs"
ROW = re.compile(r"^\| (.+?) \| .+? \| (.+?) \| \*\*([\d,.]+)x\*\* \|", re.MULTILINE)


def main() -> None:
    rows = ROW.findall((DOCS / "benchmarks.md").read_text(encoding="utf-8"))
    labels = [f"{work}\nbeside {peer}".replace("`", "") for work, peer, _ in rows]
    ratios = [float(ratio.replace(",", "")) for *_, ratio in rows]

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    figure, axes = plt.subplots(figsize=(8, 0.42 * len(rows) + 0.6), layout="constrained")
    bars = axes.barh(labels, [ratio - 1 for ratio in ratios], left=1, color="#2b6cb0")
    axes.bar_label(bars, [f"{ratio}x" for *_, ratio in rows], padding=3)
    axes.set(xscale="log", xlim=(1, 2 * max(ratios)), ylim=(len(rows) - 0.4, -0.6))
    axes.set_xlabel("times as fast as the peer (log scale)")
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "benchmarks.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
