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


def report(workload: str, times: Times) -> str:
    """One row for each of our modes and each peer. A ratio above 1 means that we are faster."""
    rows = []
    for ours in (name for name in times if name not in PEERS):
        for peer in (name for name in times if name in PEERS):
            ratios = [theirs / own for own, theirs in zip(times[ours], times[peer], strict=True)]
            own_ms, their_ms = (f"{statistics.median(times[name]):.3g}" for name in (ours, peer))
            ratio = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
            rows.append(f"| {workload} | {ours} | {own_ms} | {peer} | {their_ms} | {ratio} |")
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
    print("| Workload | Ours | ms | Peer | ms | Times the peer's speed |")
    print("|---|---|--:|---|--:|--:|")
    for workload in args.workload or STEPPED:
        print(report(workload, compare(workload, args, peer_options)), flush=True)


if __name__ == "__main__":
    main()
