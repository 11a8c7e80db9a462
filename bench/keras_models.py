#!/usr/bin/env python3
"""Time the command beside OpenVINO, TensorFlow and Keras, on models as their users have them."""

from __future__ import annotations

import argparse
import statistics
import subprocess
import sys
from pathlib import Path

from compare import speedup
from peers import HERE
from saved_models import TRAINING, TUNED, Command, between_lines, median_ms

MODELS = "resnet50 mobilenet_v2 efficientnet_b0 convnext_tiny encoder bilstm unet".split()
FILES = ("model", "model.keras")
# For each task, its arrays, its peers, and the files that tapeflow is timed on.
TASKS = {
    "one": ("one.npz", ("openvino", "tensorflow"), FILES),
    "eight": ("batch.npz", ("openvino", "tensorflow"), FILES),
    "train": ("data.npz", ("tensorflow",), FILES[:1]),
    "fit": ("data.npz", ("fit",), FILES[1:]),
}


def ours(binary: str, model: Path, arrays: Path) -> float:
    if arrays.name != "data.npz":
        return median_ms([binary, "bench", model, "--inputs", arrays])["ms"]
    output = model.with_name(f"tuned{model.suffix}")
    options: Command = ["--epochs=8", "--learning-rate=1e-7", "--output", output, "--force"]
    return between_lines([binary, "train", model, "--data", arrays, *TRAINING, *options])["ms"]


def ask(peer: subprocess.Popen[str], arrays: str) -> float:
    """A peer that cannot run the model has ended, and takes for ever."""
    if peer.poll() is None:
        print(arrays, file=peer.stdin, flush=True)
    return float(peer.stdout and peer.stdout.readline() or "inf")


def race(script: Command, folder: Path, task: str, args: argparse.Namespace) -> None:
    arrays, names, files = TASKS[task]
    # On some processors oneDNN takes seconds for a batch of one. OpenVINO stands for it there.
    env = TUNED | ({"TF_ENABLE_ONEDNN_OPTS": "0"} if "openvino" in names else {})
    pipe = subprocess.PIPE
    peers = {
        name: subprocess.Popen([*script, name, folder], stdin=pipe, stdout=pipe, text=True, env=env)
        for name in names
    }
    times: dict[str, list[float]] = {side: [] for side in (*names, *files)}
    for _ in range(args.rounds):
        for name, peer in peers.items():
            times[name].append(ask(peer, arrays))
        for file in files:
            times[file].append(ours(args.bin, folder / file, folder / arrays))
    for peer in peers.values():
        peer.communicate()
    median = {side: statistics.median(ms) for side, ms in times.items()}
    best = min(names, key=median.__getitem__)
    for file in files:
        cells = [folder.name, task, file, best, f"{median[best]:.3g}", f"{median[file]:.3g}"]
        print(f"| {' | '.join(cells)} | {speedup(times[file], times[best])} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("work", type=Path, help="a folder for the models, which are exported once")
    add("--bin", metavar="PATH", default="target/release/tapeflow", help="the command")
    add("--python-tf", metavar="PATH", default=sys.executable, help="with TensorFlow and OpenVINO")
    add("--model", action="append", choices=MODELS, help="repeatable (default: all)")
    add("--task", action="append", choices=TASKS, help="repeatable (default: all)")
    add("--rounds", metavar="N", type=int, default=3, help="runs of each side (default: 3)")
    args = parser.parse_args()
    script: Command = [args.python_tf, "-B", HERE / "keras_models_peer.py"]
    print("| Model | Task | File | Fastest peer | Its ms | Our ms | Speed |")
    print("|---|---|---|---|--:|--:|--:|")
    for name in args.model or MODELS:
        if not (args.work / name / "data.npz").exists():
            subprocess.run([*script, "export", args.work / name], check=True, env=TUNED)
        for task in args.task or TASKS:
            race(script, args.work / name, task, args)


if __name__ == "__main__":
    main()
