"""`make bench`. Each figure is a median, followed by the range."""

import argparse

import cost
import delay
import native

PARTS = ("native", "cost", "counted", "wall")

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
parser.add_argument("--sizes", nargs="+", type=int, default=[10, 110, 1100])
parser.add_argument("--runs", type=int, default=3)
options = parser.parse_args()

if "native" in options.parts:
    native.run(options.sizes, options.runs)
if "cost" in options.parts:
    cost.run(options.sizes, options.runs, ["idle", "reclaim", "churn"])
for part in "counted", "wall":
    if part in options.parts:
        delay.run(options.runs, counted=part == "counted")
