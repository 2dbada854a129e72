#!/usr/bin/env python3
"""What `enable_lora` costs requests that use no adapter: `short` on two engines, in turns.

python benchmarks/lora_idle.py models/qwen3-0.6b
"""

import gc
import json
import statistics
import sys

from workloads import engine_settings, run_round

from corellm import LLM

model = sys.argv[1]
engines = [
    LLM(model, gpu_memory_utilization=0.45, capture_at_start=True, **engine_settings([name]))
    for name in ("short", "lora")
]
seconds: list[list[float]] = [[], []]
for number in range(5):
    for llm, own in zip(engines, seconds, strict=True):
        gc.collect()
        own.append(round(run_round("corellm", llm, model, "short", number)["seconds"], 3))
ratio = statistics.median(seconds[0]) / statistics.median(seconds[1])
print(json.dumps({"speed_with_lora_enabled": round(ratio, 3), "rounds": seconds}))
