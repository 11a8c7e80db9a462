#!/usr/bin/env python3
"""Time the tapeflow command and TensorFlow on models that take strings, in alternating runs."""

from __future__ import annotations

import argparse
import subprocess
from functools import partial
from pathlib import Path

from peers import HERE
from saved_models import TUNED, Command, compare_all, median_ms, race

BATCHES = {"text": (1, 32, 320, 3200), "jpeg": (1, 8, 32), "examples": (1, 256, 2560)}


def compare(name: str, folder: Path, args: argparse.Namespace) -> None:
    python: Command = [args.python_tf, "-B"]
    export: Command = [*python, HERE / "served_tf.py", name, folder, *map(str, BATCHES[name])]
    subprocess.run(export, check=True, env=TUNED)
    for batch in BATCHES[name]:
        inputs = folder / f"batch{batch}.npz"
        ours = partial(median_ms, [args.bin, "bench", folder / "model", "--inputs", inputs])
        theirs: Command = [*python, HERE / "saved_model_tf.py", "bench", folder, inputs]
        race(f"{name}, batch {batch}", args.rounds, ours, partial(median_ms, theirs, TUNED))


if __name__ == "__main__":
    compare_all(__doc__, list(BATCHES), compare)
