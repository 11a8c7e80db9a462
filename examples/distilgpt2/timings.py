#!/usr/bin/env python3
"""Time a token in the `transformers` library, to set beside the example's `--timings`."""

import argparse
import statistics
import time

import torch
from transformers import AutoModelForCausalLM

TOKENS = 64


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--bf16", action="store_true", help="hold the weights in bf16")
    args = parser.parse_args()
    dtype = torch.bfloat16 if args.bf16 else torch.float32
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype).eval()
    token, cache, times = torch.tensor([[0]]), None, []
    with torch.inference_mode():
        for _ in range(TOKENS):
            start = time.perf_counter()
            output = model(token, past_key_values=cache, use_cache=True)
            token, cache = output.logits[:, -1:].argmax(-1), output.past_key_values
            times.append(time.perf_counter() - start)
    print(f"a median of {1e3 * statistics.median(times):.1f}ms per token")


if __name__ == "__main__":
    main()
