#!/usr/bin/env python3
"""Time tapeflow and its peers in alternating runs, and print them side by side."""

from __future__ import annotations

import argparse
import json
import statistics
import subprocess
import sys
from collections import defaultdict

from peers import HERE, ON_CPU, ON_GPU, PEERS, USUAL, WORKLOADS

OURS = ["cargo", "bench", "--quiet", "--package", "tapeflow", "--bench", "workloads"]
STEPPED = [name for name in WORKLOADS if name != "startup"]
HEADER = """\
| Workload | Peer | Peer, ms | Eager, ms | Traced, ms | Eager speed | Traced speed |
|---|---|--:|--:|--:|--:|--:|"""

# For each workload and contestant, its median time in each round.
Times = dict[str, dict[str, list[float]]]


def measure(command: list[str], times: Times) -> None:
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    print(output, end="", file=sys.stderr, flush=True)
    for row in map(json.loads, output.splitlines()):
        times[row["workload"]][row["peer"]].append(row["median_ms"])


def speedup(ours: list[float], theirs: list[float]) -> str:
    """How many times as fast we are: the median of the rounds' ratios, and their range."""
    ratios = [their_ms / our_ms for our_ms, their_ms in zip(ours, theirs, strict=True)]
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"


def report(workload: str, times: dict[str, list[float]]) -> str:
    """One row for each peer, the fastest first."""
    eager, traced = times["tapeflow-eager"], times["tapeflow-traced"]
    rows = []
    for peer in sorted(times.keys() & PEERS, key=lambda name: statistics.median(times[name])):
        medians = [f"{statistics.median(ms):.3g}" for ms in (times[peer], eager, traced)]
        ratios = [speedup(eager, times[peer]), speedup(traced, times[peer])]
        rows.append(f"| {' | '.join([workload, peer, *medians, *ratios])} |")
    return "\n".join(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to peers.py.")
    add = parser.add_argument
    add("--peer", action="append", choices=PEERS, help="repeatable (default: all of the device)")
    add("--workload", action="append", choices=STEPPED, help="repeatable (default: most)")
    add("--device", default="cpu", help="where tapeflow runs: cpu, gpu or gpu:N")
    add("--rounds", metavar="N", type=int, default=5, help="runs of each side (default: 5)")
    add("--threads", metavar="N", type=int, help="default: all cores")
    args, options = parser.parse_known_args()
    threads = ["--threads", str(args.threads)] if args.threads else []
    theirs = [sys.executable, str(HERE / "peers.py"), *threads, *options]
    on_cpu = args.device == "cpu"
    theirs += [f"--peer={peer}" for peer in args.peer or (ON_CPU if on_cpu else ON_GPU)]
    ours = OURS if on_cpu else [*OURS, "--features", "gpu"]

    subprocess.run([*ours, "--no-run"], check=True)
    print(HEADER)
    times: Times = defaultdict(lambda: defaultdict(list))
    for workload in args.workload or [name for name in STEPPED if name in USUAL]:
        for _ in range(args.rounds):
            measure([*ours, "--", workload, "--device", args.device, *threads], times)
            measure([*theirs, f"--workload={workload}"], times)
        print(report(workload, times[workload]), flush=True)


if __name__ == "__main__":
    main()
