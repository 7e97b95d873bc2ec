"""Runs the benchmarks: `python -m benchmarks [SECTION ...] [--chart FILE.png]`."""

import argparse

from benchmarks import datasets, rollouts, runs, scaling, single, snapshots, text, vector
from benchmarks.timing import Row, print_table

SECTIONS = {
    "single": single.PARTS,
    "vector": vector.PARTS,
    "rollouts": [rollouts.rows],
    "runs": [runs.rows],
    "snapshots": snapshots.PARTS,
    "datasets": datasets.PARTS,
    "scaling": scaling.PARTS,
    "text": [text.rows],
    "ray": [rollouts.ray_rows],
}


def draw(rows: list[Row], path: str) -> None:
    from matplotlib.figure import Figure

    speedups = sorted((row for row in rows if row.label), key=lambda row: row.ratio)
    figure = Figure(figsize=(8, 0.5 * len(speedups) + 1), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh([row.label for row in speedups], [row.ratio - 1 for row in speedups], left=1)
    axes.bar_label(bars, [f"{row.ratio:.1f}x" for row in speedups], padding=3)
    axes.set(xscale="log", xlabel="times as fast (logarithmic scale)", xlim=(0.8, 60))
    ticks = [1, 2, 5, 10, 20, 50]
    axes.set_xticks(ticks, map(str, ticks))
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description="Times the library beside its peers.")
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; default all")
    parser.add_argument("--chart", help="an image file for the speed-ups")
    args = parser.parse_args()
    if unknown := set(args.sections) - set(SECTIONS):
        parser.error(f"no such section: {', '.join(unknown)}")
    rows = print_table(part for name in args.sections or SECTIONS for part in SECTIONS[name])
    if args.chart:
        draw(rows, args.chart)


if __name__ == "__main__":
    main()
