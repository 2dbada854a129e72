#!/usr/bin/env python3
"""Time and host memory for 1,000 and 10,000 queued prompts, on a tiny model so the host shows."""

import json
import random
import tempfile
import time
import tracemalloc

from corellm import LLM, SamplingParams
from corellm.testing import tiny_checkpoint


def generate(llm: LLM, count: int) -> float:
    draw = random.Random(count)
    prompts = [draw.choices(range(256), k=32) for _ in range(count)]
    llm.reset_prefix_cache()
    start = time.perf_counter()
    llm.generate(prompts, SamplingParams(max_tokens=8, ignore_eos=True), use_tqdm=False)
    return time.perf_counter() - start


with tempfile.TemporaryDirectory() as folder, LLM(tiny_checkpoint(folder)) as engine:
    generate(engine, 600)
    for prompts in (1_000, 10_000):
        seconds = generate(engine, prompts)
        tracemalloc.start()
        generate(engine, prompts)
        peak = tracemalloc.get_traced_memory()[1] / 2**20
        tracemalloc.stop()
        print(json.dumps({"prompts": prompts, "seconds": round(seconds, 2), "MiB": round(peak, 1)}))
