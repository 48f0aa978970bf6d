"""Draw the everyday programs' speed-ups, from the file that ``python -m benchmarks.everyday --json`` wrote."""

import argparse
import json
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure


def draw(report):
    rows = dict(sorted(report["steady"].items(), key=lambda item: item[1]["ratio"]))
    places, ratios = np.arange(len(rows)), np.array([row["ratio"] for row in rows.values()])
    figure = Figure(figsize=(7.5, 0.27 * len(rows) + 1.3), layout="constrained")
    axes = figure.subplots()
    axes.barh(places, ratios - 1, left=1, color=np.where(ratios < 1, "lightcoral", "lightsteelblue"), label="warmed up")
    marks = {
        ("first run", "o"): {name: row["ratio"] for name, row in report.get("first_run", {}).items()},
        ("jax.jit, where it can run", "x"): {
            name: row["ratio"] / row["jit_ratio"] for name, row in rows.items() if "jit_ratio" in row
        },
    }
    for (label, marker), found in marks.items():
        if found:
            axes.plot([found.get(name, np.nan) for name in rows], places, marker, color="black", ms=4, label=label)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_yticks(places, [f"{name}  {ratio:.2g}x" for name, ratio in zip(rows, ratios)])
    axes.set(xlabel="speed-up over NumPy (left of 1x is a loss)", title="Unedited NumPy programs", ymargin=0.01)
    axes.legend(loc="lower right")
    return figure


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.plot", description=__doc__)
    parser.add_argument("samples", type=Path, nargs="+", help="one file, and perhaps another made with --first-run")
    parser.add_argument("--to", type=Path, required=True, metavar="FILE", help="the picture")
    args = parser.parse_args()
    report = {key: rows for path in args.samples for key, rows in json.loads(path.read_text()).items()}
    if "steady" not in report:
        parser.error("these files have no warmed-up samples: make one without --first-run and --memory")
    draw(report).savefig(args.to, dpi=110)


if __name__ == "__main__":
    main()
