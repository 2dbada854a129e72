#!/usr/bin/env python3
"""Measure what sleep at level 2 frees on a GPU, and the time to wake with new weights.

    python benchmarks/sleep.py models/qwen3-8b

The new weights are random, and lie on the same GPU, as a trainer's do.
"""

import json
import sys
import time
from typing import Any
from unittest import mock

import torch
import transformers

from corellm import LLM, SamplingParams


def free_gib() -> float:
    torch.cuda.synchronize()
    return torch.cuda.mem_get_info()[0] / 2**30


def measure(folder: str, **options: Any) -> dict[str, Any]:
    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device("cuda"):
        trained = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    weights, params = list(trained.named_parameters()), SamplingParams(max_tokens=8, temperature=0)
    before = free_gib()
    with LLM(folder, load_format="dummy", enable_sleep_mode=True, **options) as llm:
        llm.generate(["Hello"] * 64, params, use_tqdm=False)
        awake, seconds = free_gib(), []
        with mock.patch.object(torch.cuda.CUDAGraph, "capture_begin") as capture:
            for _ in range(3):
                llm.sleep(level=2)
                asleep, start = free_gib(), time.perf_counter()
                llm.wake_up()
                llm.apply_model(lambda model: len(model.load_weights(weights)))
                llm.generate("Hello", params, use_tqdm=False)
                seconds.append(round(time.perf_counter() - start, 2))
    return {
        "engine_gib": round(before - awake, 2),
        "asleep_gib": round(before - asleep, 2),
        "freed": round((asleep - awake) / (before - awake), 3),
        "seconds_to_wake_load_and_answer": seconds,
        "captures": capture.call_count,
    }


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1], gpu_memory_utilization=0.75)))
