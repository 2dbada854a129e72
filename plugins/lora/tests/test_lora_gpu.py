"""The engine on a GPU, with CUDA graphs, against PEFT's unmerged float32 model."""

import random

import pytest

from corellm.testing import metric, reference_model, tiny_checkpoint

pytestmark = pytest.mark.gpu

ON_GPU = {"device": "cuda", "gpu_memory_utilization": 0.1, "max_num_seqs": 16}


def long_prompts(count):
    draw = random.Random(count)
    return [draw.choices(range(272), k=draw.randint(170, 240)) for _ in range(count)]


def test_every_variant_matches_peft_in_float32(start, check, variants, base):
    adapters = [*variants.values(), base]
    with start(max_loras=4, max_num_batched_tokens=128, **ON_GPU) as llm:
        check(llm, adapters * 2, max_tokens=12)
        assert metric(llm, "lora_device_loads") >= len(variants)  # so slots were reused in graphs
        check(llm, [base, base])
        check(llm, [variants["dora everywhere"]], prompt_logprobs=None)


def test_mixed_batches_match_peft_in_bfloat16(start, check, workshop, base, tmp_path):
    # Small weights keep rounding far below what an adapter changes.
    model = tiny_checkpoint(tmp_path, initializer_range=0.04)
    everything = r".*(_proj|embed_tokens|lm_head)"
    adapters = [
        workshop.make(model, r=16),
        workshop.make(model, r=3, use_rslora=True, lora_alpha=2),
        workshop.make(model, use_dora=True, target_modules=everything, strength=0.05),
        workshop.make(model, target_modules=["v_proj", "up_proj", "lm_head"]),
        type(base)(None, reference_model(model)),
    ]
    with start(model, dtype="bfloat16", max_loras=4, max_num_batched_tokens=4096, **ON_GPU) as llm:
        check(llm, adapters * 3, tolerance=0.1, max_tokens=12)
        for count in (5, 15):  # a graph of coarse tiles, and a step too large for any graph
            check(llm, (adapters * 3)[:count], long_prompts(count), tolerance=0.1)
        for adapter in adapters[:-1]:
            with pytest.raises(AssertionError, match="differ"):
                check(llm, [type(base)(None, adapter.reference)], long_prompts(1), tolerance=0.1)
