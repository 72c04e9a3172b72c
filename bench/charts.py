"""Redraw the charts in docs/ from the tables in docs/benchmarks.md. Needs matplotlib."""

from pathlib import Path
from typing import Any

from matplotlib import pyplot

DOCS = Path(__file__).resolve().parent.parent / "docs"
OURS, PEER = "#2563eb", "#9ca3af"


def table(first_heading: str) -> list[list[str]]:
    """The rows of the table whose first column has this heading."""
    blocks = (DOCS / "benchmarks.md").read_text().split("\n\n")
    [block] = [block for block in blocks if block.startswith(f"| {first_heading} |")]
    return [[cell.strip() for cell in row.split("|")[1:-1]] for row in block.splitlines()[2:]]


def number(cell: str) -> float:
    return float(cell.replace(",", ""))


def save(figure: Any, name: str) -> None:
    figure.savefig(DOCS / name, metadata={"Date": None, "Creator": None})


def draw_peers() -> None:
    rows = [row for row in table("gpt-oss-20b, tokens/s") if row[2]]
    figure, panels = pyplot.subplots(1, len(rows), figsize=(9, 3), layout="constrained")
    figure.suptitle("gpt-oss-20b on one H100, tokens/s")
    for axes, (workload, ours, peer, _) in zip(panels, rows, strict=True):
        bars = axes.bar(["Treadle", "llama.cpp"], [number(ours), number(peer)], color=[OURS, PEER])
        axes.bar_label(bars, [ours, peer])
        axes.set(xlabel=workload, yticks=[])
        axes.margins(y=0.15)
        axes.spines["left"].set_visible(False)
    save(figure, "peers.svg")


def draw_latency() -> None:
    rows = table("Requests/s")
    output = [number(row[2]) for row in rows]
    figure, axes = pyplot.subplots(figsize=(7, 3.4), layout="constrained")
    for column, label, color in ((5, "Median", OURS), (6, "99th percentile", PEER)):
        axes.plot(output, [number(row[column]) for row in rows], "o-", label=label, color=color)
    axes.set(xlabel="Output, tokens/s", ylabel="Between tokens, ms", yscale="log", xlim=0)
    axes.set_yticks([3, 10, 30, 100], ["3", "10", "30", "100"])
    axes.set_title("gpt-oss-20b on one H100, streamed over HTTP")
    axes.legend(frameon=False)
    save(figure, "latency.svg")


if __name__ == "__main__":
    style = {"svg.fonttype": "none", "axes.spines.top": False, "axes.spines.right": False}
    pyplot.rcParams.update(style | {"svg.hashsalt": "treadle"})
    draw_peers()
    draw_latency()
