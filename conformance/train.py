#!/usr/bin/env python3
"""Has the CLI take one training step on each model of the suite `pipelines`, and holds the result
against the same step in TensorFlow, which must also load and run it."""

from __future__ import annotations

import argparse
import multiprocessing
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

import check
import compare
import manifest
from check import Failure
from generate import configure_tensorflow
from spec import Arrays

RATE, TOLERANCE = 0.5, 2e-4


def checkpoint(model_dir: Path) -> Arrays:
    import tensorflow as tf

    from reference import VALUE_SUFFIX

    reader = tf.train.load_checkpoint(str(model_dir / "variables" / "variables"))
    keys = reader.get_variable_to_shape_map()
    return {key.removesuffix(VALUE_SUFFIX): np.asarray(reader.get_tensor(key)) for key in keys}


def differences(original: Path, tuned: Path, inputs: Arrays, labels: np.ndarray) -> Iterator[str]:
    import reference

    before, after, model = checkpoint(original), checkpoint(tuned), reference.load(original)
    changes, want = model.step(inputs, labels, RATE)
    largest = max(float(np.abs(change).max()) for change in changes.values())
    if not largest or before.keys() != after.keys():
        yield "the step changes nothing, or the checkpoint's keys differ"
    for key, change in changes.items():
        # The change is the difference of two weights, each of which has been rounded.
        atol = TOLERANCE * largest + 2e-7 * float(np.abs(before[key]).max())
        if problem := compare.array_difference(after[key] - before[key], change, TOLERANCE, atol):
            yield f"the change of {key}: {problem}"
    # This shows that tables and the states of generators have moved on alike, too.
    got, atol = reference.load(tuned).run(inputs)["y"], TOLERANCE * float(np.abs(want).max())
    if problem := compare.array_difference(got, want, TOLERANCE, atol):
        yield f"the tuned model's output: {problem}"


def check_case(binary: str, folder: Path) -> Failure | None:
    inputs = check.load_npz(folder / "inputs.npz")
    output = check.load_npz(folder / "values.npz")["y"]
    labels = output + np.random.default_rng(0).normal(0, 0.1, output.shape).astype(output.dtype)
    with tempfile.TemporaryDirectory(prefix="tapeflow-train-") as scratch:
        data, tuned = Path(scratch, "data.npz"), Path(scratch, "tuned")
        np.savez(data, allow_pickle=False, **inputs, target=labels)
        arguments = ["train", str(folder / manifest.MODEL_DIR), "--data", str(data)]
        arguments += ["--labels", "target", "--of", "y", "--loss", "mse", "--optimizer", "sgd"]
        arguments += ["--learning-rate", str(RATE), "--no-shuffle", "--inference-mode"]
        code, stderr = check.call_binary([binary], 120, [*arguments, "--output", str(tuned)])
        if code != 0:
            return Failure("(no step)", stderr.partition("error: ")[2][:300])
        original = folder / manifest.MODEL_DIR
        if (folder / "twin").exists():
            original, tuned = folder / "twin", with_weights(folder / "twin", tuned)
        problem = next(differences(original, tuned, inputs, labels), None)
    return Failure("(wrong step)", problem) if problem else None


def with_weights(twin: Path, tuned: Path) -> Path:
    """A model that only a GPU runs is loaded, and then run as its twin."""
    import reference

    reference.load(tuned)
    (tuned / "saved_model.pb").write_bytes((twin / "saved_model.pb").read_bytes())
    return tuned


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases_dir", type=Path)
    parser.add_argument("--bin", required=True, help="the tapeflow executable")
    parser.add_argument("--only", default="*", metavar="GLOB")
    parser.add_argument("--jobs", type=int, default=2)
    args = parser.parse_args()
    folders = check.select(args.cases_dir, ["pipelines"], args.only)
    with ProcessPoolExecutor(
        args.jobs, multiprocessing.get_context("spawn"), configure_tensorflow
    ) as pool:
        failures = pool.map(partial(check_case, args.bin), folders)
        return 0 if check.report(zip(folders, failures, strict=True)) else 1


if __name__ == "__main__":
    sys.exit(main())
