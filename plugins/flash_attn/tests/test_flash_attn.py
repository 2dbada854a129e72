import pytest

from corellm import LLM, SamplingParams
from corellm.testing import assert_matches, metric, reference_model, tiny_checkpoint


@pytest.mark.parametrize(
    ("options", "cause"), [({}, "Hopper or later GPU"), ({"block_size": 64}, "at most 32, got 64")]
)
def test_what_it_cannot_do_is_refused(tiny, options, cause):
    with pytest.raises(ValueError, match=f"'flash-attn' needs .*{cause}"):
        LLM(tiny, device="cpu", attention_backend="FLASH_ATTN", **options)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "config"),
    [("qwen3", {"head_dim": 128}), ("mistral", {"head_dim": 64, "sliding_window": 50})],
)
def test_it_matches_transformers_with_graphs_chunks_and_preemption(tmp_path, family, config):
    pytest.importorskip("flash_attn.cute")
    model = tiny_checkpoint(tmp_path, family, **config)
    prompts = [[(7 * n + 3 * i) % 256 for i in range(n)] for n in (1, 30, 64, 65, 150, 90, 150)]
    params = SamplingParams(max_tokens=40, logprobs=2, ignore_eos=True, seed=0)
    limits = {"max_num_batched_tokens": 64, "num_gpu_blocks_override": 24}
    options = {"dtype": "float16", "gpu_memory_utilization": 0.05}
    with LLM(model, attention_backend="flash-attn", **limits, **options) as llm:
        results = llm.generate(prompts, params)
        assert metric(llm, "num_preemptions") > 0
    assert_matches(reference_model(model), results, tolerance=0.05)
