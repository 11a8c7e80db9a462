#!/usr/bin/env python3
"""Time tapeflow and its peers in alternating runs, and print them side by side."""

from __future__ import annotations

import argparse
import json
import statistics
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

from peers import PEERS, WORKLOADS

HERE = Path(__file__).parent
OURS = ["cargo", "bench", "--quiet", "--package", "tapeflow", "--bench", "workloads"]
STEPPED = [name for name in WORKLOADS if name != "startup"]

# For each contestant, its median time in each round.
Times = dict[str, list[float]]


def measure(command: list[str], times: Times) -> None:
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    for row in map(json.loads, output.splitlines()):
        times[row["peer"]].append(row["median_ms"])


def compare(workload: str, args: argparse.Namespace, peer_options: list[str]) -> Times:
    threads = ["--threads", str(args.threads)] if args.threads else []
    peers = [f"--peer={peer}" for peer in args.peer or PEERS]
    theirs = [
        sys.executable,
        str(HERE / "peers.py"),
        f"--workload={workload}",
        *peers,
        *threads,
        *peer_options,
    ]
    times: Times = defaultdict(list)
    for _ in range(args.rounds):
        measure([*OURS, "--", workload, *threads], times)
        measure(theirs, times)
    return times


def speedup(ours: list[float], theirs: list[float]) -> str:
    """How many times as fast we are: the median of the rounds' ratios, and their range."""
    ratios = [their_ms / our_ms for our_ms, their_ms in zip(ours, theirs, strict=True)]
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"


def report(workload: str, times: Times) -> str:
    """One row for each peer."""
    eager, traced = times["tapeflow-eager"], times["tapeflow-traced"]
    rows = []
    for peer in (name for name in times if name in PEERS):
        medians = [f"{statistics.median(ms):.3g}" for ms in (times[peer], eager, traced)]
        ratios = [speedup(eager, times[peer]), speedup(traced, times[peer]), speedup(traced, eager)]
        rows.append(f"| {' | '.join([workload, peer, *medians, *ratios])} |")
    return "\n".join(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to peers.py.")
    add = parser.add_argument
    add("--peer", action="append", choices=PEERS, help="repeatable (default: all)")
    add("--workload", action="append", choices=STEPPED, help="repeatable (default: all)")
    add("--rounds", metavar="N", type=int, default=5, help="runs of each side (default: 5)")
    add("--threads", metavar="N", type=int, help="default: all cores")
    args, peer_options = parser.parse_known_args()

    subprocess.run([*OURS, "--no-run"], check=True)
    speeds = "Eager over peer | Traced over peer | Traced over eager"
    print(f"| Workload | Peer | Peer, ms | Eager, ms | Traced, ms | {speeds} |")
    print("|---|---|" + "--:|" * 6)
    for workload in args.workload or STEPPED:
        print(report(workload, compare(workload, args, peer_options)), flush=True)


if __name__ == "__main__":
    main()
