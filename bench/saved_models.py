#!/usr/bin/env python3
"""Time the tapeflow command and TensorFlow on Keras's models, in alternating runs."""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path

from compare import speedup
from peers import BASE_ENV, HERE, TUNED_ENV, whole_process

RECURRENT = ("LSTM", "GRU")
MODELS = ("ResNet50", "MobileNetV2", *RECURRENT)
TUNED = BASE_ENV | TUNED_ENV | dict(os.environ)
# The tuning of malloc would count against TensorFlow's memory.
LEAN = BASE_ENV | {"TF_ENABLE_ONEDNN_OPTS": "1"} | dict(os.environ)
TRAINING = "--labels labels --loss sparse-cross-entropy --from-logits --optimizer sgd".split()
WARM_EPOCHS, TIMED_EPOCHS = 3, 5

Command = list[str | Path]
Figures = dict[str, float]


def median_ms(command: Command, env: dict[str, str] | None = None) -> Figures:
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, env=env).stdout
    return {"ms": json.loads(output)["median_ms"]}


def between_lines(command: Command) -> Figures:
    """`tapeflow train` prints a line after each epoch, and an epoch here is one step."""
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        times = [time.perf_counter() for _ in process.stdout or ()]
    if process.returncode != 0:
        raise subprocess.CalledProcessError(process.returncode, command)
    return {"ms": 1e3 * statistics.median(b - a for a, b in pairwise(times[WARM_EPOCHS - 1 :]))}


def race(task: str, rounds: int, *sides: Callable[[], Figures]) -> None:
    results = [[side() for side in sides] for _ in range(rounds)]
    for unit in results[0][0]:
        ours, theirs = ([result[side][unit] for result in results] for side in (0, 1))
        medians = f"{statistics.median(theirs):.4g} | {statistics.median(ours):.4g}"
        print(f"| {task}, {unit} | {medians} | {speedup(ours, theirs)} |", flush=True)


def compare(name: str, folder: Path, args: argparse.Namespace) -> None:
    def tensorflow(mode: str, argument: str | Path) -> Command:
        return [args.python_tf, "-B", HERE / "saved_model_tf.py", mode, folder, argument]

    def tapeflow(mode: str, *options: str | Path) -> Command:
        return [args.bin, mode, folder / "model", *options]

    def infer(images: Path, task: str) -> None:
        ours, theirs = tapeflow("bench", "--inputs", images), tensorflow("bench", images)
        race(task, args.rounds, lambda: median_ms(ours), lambda: median_ms(theirs, TUNED))

    def fine_tune(model: Path, data: Path, task: str) -> None:
        output, epochs = folder / f"tuned{model.suffix}", f"--epochs={WARM_EPOCHS + TIMED_EPOCHS}"
        options: Command = [epochs, "--learning-rate=1e-7", "--output", output, "--force"]
        ours: Command = [args.bin, "train", model, "--data", data, *TRAINING, *options]
        theirs = tensorflow("train", data)
        race(task, args.rounds, lambda: between_lines(ours), lambda: median_ms(theirs, TUNED))

    subprocess.run(tensorflow("export", name), check=True, env=TUNED)
    if name in RECURRENT:
        for model, kind in (("model", "SavedModel"), ("model.keras", "Keras file")):
            fine_tune(folder / model, folder / "sequences.npz", f"{name}, a step on its {kind}")
        return
    for batch in (1, 8):
        infer(folder / f"images{batch}.npz", f"{name}, batch {batch}")
    fine_tune(folder / "model", folder / "data8.npz", f"{name}, a step of fine-tuning on 8")

    image = folder / "images1.npz"
    run = tapeflow("run", "--inputs", image, "--output", folder / "logits.npz")
    race(
        f"{name}, start to first result",
        args.rounds,
        lambda: whole_process(run, LEAN),
        lambda: whole_process(tensorflow("run", image), LEAN),
    )


def compare_all(
    description: str | None,
    models: Sequence[str],
    compare_one: Callable[[str, Path, argparse.Namespace], None],
) -> None:
    """Reads the command line, and prints a table of the models that it names."""
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    add("--bin", metavar="PATH", default="target/release/tapeflow", help="the command")
    add("--python-tf", metavar="PATH", default=sys.executable, help="Python with TensorFlow")
    add("--model", action="append", choices=models, help="repeatable (default: all)")
    add("--rounds", metavar="N", type=int, default=5, help="runs of each side (default: 5)")
    args = parser.parse_args()
    print("| Task | TensorFlow | tapeflow | TensorFlow over tapeflow |\n|---|--:|--:|--:|")
    for name in args.model or models:
        with tempfile.TemporaryDirectory() as folder:
            compare_one(name, Path(folder), args)


if __name__ == "__main__":
    compare_all(__doc__, MODELS, compare)
