#!/usr/bin/env python3
"""CPU time and Python's peak memory for 1,000 and 10,000 queued prompts, on a tiny model."""

import json
import random
import tempfile
import time
import tracemalloc

from corellm import LLM, SamplingParams
from corellm.testing import tiny_checkpoint


def generate(llm: LLM, count: int) -> float:
    draw = random.Random(count)
    prompts = [draw.choices(range(256), k=8) for _ in range(count)]
    llm.reset_prefix_cache()
    start = time.process_time()
    llm.generate(
        prompts, SamplingParams(max_tokens=2, temperature=0, ignore_eos=True), use_tqdm=False
    )
    return time.process_time() - start


with tempfile.TemporaryDirectory() as folder:
    engine = LLM(tiny_checkpoint(folder, num_hidden_layers=1))
    generate(engine, 100)
    for prompts in (1_000, 10_000):
        seconds = generate(engine, prompts)
        tracemalloc.start()
        generate(engine, prompts)
        peak = tracemalloc.get_traced_memory()[1] / 2**20
        tracemalloc.stop()
        print(json.dumps({"prompts": prompts, "seconds": round(seconds, 2), "MiB": round(peak, 1)}))
