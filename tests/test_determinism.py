"""`deterministic=True`: equal to the last bit, in bfloat16."""

import shutil

import pytest

from corellm import SamplingParams
from corellm.testing import metric, tiny_checkpoint

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
EXACT = {"dtype": "bfloat16", "deterministic": True}


def outcomes(llm, prompts, **sampling):
    params = SamplingParams(max_tokens=24, logprobs=0, ignore_eos=True, **sampling)
    outputs = [result.outputs[0] for result in llm.generate(prompts, params, False)]
    return [(output.token_ids, output.cumulative_logprob) for output in outputs]


ON_GPU = pytest.param({"device": "cuda", "gpu_memory_utilization": 0.05}, marks=pytest.mark.gpu)


@pytest.mark.parametrize("device", [{}, ON_GPU], ids=["cpu", "cuda"])
@pytest.mark.parametrize("sampling", [{"temperature": 0}, {"seed": 1, "top_p": 0.9}])
@pytest.mark.parametrize(("family", "config"), [("qwen3", {}), ("mistral", {"sliding_window": 50})])
def test_alone_or_batched_chunked_cached_preempted_and_drafted(
    cpu_llm, tmp_path, random_prompts, sampling, family, config, device
):
    model = tiny_checkpoint(tmp_path, family, **config)
    prompts = random_prompts(1, 30, 64, 65, 150, 90)
    plain = cpu_llm(model, enable_prefix_caching=False, **EXACT, **device)
    alone = [outcomes(plain, [prompt], **sampling)[0] for prompt in prompts]
    drafts = {"model": str(model), "num_speculative_tokens": 3, "adaptive": False}
    limits = {"max_num_batched_tokens": 37, "num_gpu_blocks_override": 20}
    busy = cpu_llm(model, speculative_config=drafts, **limits, **EXACT, **device)
    assert outcomes(busy, prompts + prompts[::-1], **sampling) == alone + alone[::-1]
    for name in ("prefix_cache_hits", "num_preemptions", "spec_decode_num_accepted_tokens"):
        assert metric(busy, name) > 0


def test_what_cannot_be_promised_is_refused(cpu_llm, tmp_path):
    for options, cause in [
        ({"dtype": "float16"}, "float32 or bfloat16"),
        ({"enable_lora": True}, "plugin 'lora'"),
        ({"runner": "pooling"}, "models that generate"),
        ({"model": tiny_checkpoint(tmp_path, "gpt2")}, "torch's gelu"),
        ({"model_impl": "transformers"}, "torch's .*mean"),
    ]:
        with pytest.raises(ValueError, match=f"deterministic=True cannot .*{cause}"):
            cpu_llm(**EXACT | options)
