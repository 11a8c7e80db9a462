#!/usr/bin/env python3
"""Hold the logits that `--logits` wrote against those of the `transformers` library."""

import argparse
import sys

import numpy as np
import torch
from transformers import AutoModelForCausalLM

TOLERANCE = 1e-3


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logits", metavar="FILE.npz")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    args = parser.parse_args()
    ours = np.load(args.logits)
    model = AutoModelForCausalLM.from_pretrained(args.model).eval()
    with torch.no_grad():
        theirs = model(torch.from_numpy(ours["input_ids"].astype(np.int64))).logits.numpy()
    difference = np.abs(ours["logits"] - theirs).max()
    print(f"the largest difference among {theirs.shape} logits is {difference:.2e}")
    return int(not difference <= TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
