"""In float32, greedy tokens equal transformers' and log-probabilities agree, however they run."""

import pytest
import torch

from corellm import LLM, SamplingParams
from corellm.testing import assert_matches, metric, reference_model, tiny_checkpoint

GREEDY = {"temperature": 0, "logprobs": 3, "ignore_eos": True}
TEXTS = [
    "The capital of France is",
    "def fibonacci(n):\n    '''Return the nth Fibonacci number.'''\n",
    "Once upon a time, in a small village by the sea, there lived an old fisherman who",
]


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize(
    ("options", "evidence"),
    [
        ({"max_num_seqs": 1, "enable_prefix_caching": False}, "generation_tokens"),
        ({"enable_chunked_prefill": False}, "generation_tokens"),
        ({"max_num_batched_tokens": 7}, "generation_tokens"),
        ({"block_size": 4}, "prefix_cache_hits"),
        ({"block_size": 4, "num_gpu_blocks_override": 18}, "num_preemptions"),
    ],
    ids=["alone", "batched", "chunked", "cached", "preempted"],
)
def test_tiny_qwen3(cpu_llm, tiny_reference, random_prompts, options, evidence, overlap):
    llm = cpu_llm(async_scheduling=overlap, **options)
    prompts = random_prompts(1, 16, 17, 40, 9) * 2
    scored = [SamplingParams(max_tokens=20, prompt_logprobs=2, **GREEDY)] * 5
    results = llm.generate(prompts, scored + [SamplingParams(max_tokens=20, **GREEDY)] * 5)
    assert [result.prompt_token_ids for result in results] == prompts
    assert [len(result.prompt_logprobs) for result in results[:5]] == [1, 16, 17, 40, 9]
    assert_matches(tiny_reference, results, tolerance=1e-4, greedy_among=258)
    assert metric(llm, evidence) > 0
    assert metric(llm, "kv_cache_usage_perc") == 0


@pytest.fixture(scope="module")
def smollm_reference(smollm):
    return reference_model(smollm)


@pytest.mark.parametrize("ranks", [1, 3])
def test_smollm(smollm, smollm_reference, ranks):
    params = SamplingParams(max_tokens=10, **GREEDY)
    tight = {"block_size": 4, "num_gpu_blocks_override": 15, "max_num_batched_tokens": 12}
    with LLM(smollm, device="cpu", dtype="float32", tensor_parallel_size=ranks, **tight) as llm:
        results = llm.generate(TEXTS, params)  # batched, chunked and preempted
        assert metric(llm, "num_preemptions") > 0
        results += llm.generate(TEXTS[0], SamplingParams(prompt_logprobs=1, **GREEDY))  # alone
        results += llm.generate(TEXTS[0], params)
        tokenizer = llm.get_tokenizer()
    assert results[-1].num_cached_tokens == 4
    assert results[0]["text"].startswith(" Paris")
    assert [r["text"] for r in results] == [tokenizer.decode(r["token_ids"]) for r in results]
    assert_matches(smollm_reference, results, tolerance=2e-4, greedy_among=len(tokenizer))


def test_ranks_may_outnumber_kv_heads(cpu_llm, tmp_path, random_prompts):
    """The vocabulary and the MLP do not divide by two either, and there are biases to add once."""
    odd = {"vocab_size": 261, "intermediate_size": 51, "attention_bias": True}
    folder = tiny_checkpoint(tmp_path, num_key_value_heads=1, tie_word_embeddings=True, **odd)
    llm = cpu_llm(folder, tensor_parallel_size=2, max_num_batched_tokens=16, async_scheduling=True)
    results = llm.generate(random_prompts(3, 30), SamplingParams(prompt_logprobs=1, **GREEDY))
    assert_matches(reference_model(folder), results, tolerance=1e-4, greedy_among=258)


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.4), (torch.float16, 0.05)])
def test_half_precision_on_the_cpu(cpu_llm, tiny_reference, random_prompts, dtype, tolerance):
    results = cpu_llm(dtype=dtype).generate(random_prompts(5, 30), SamplingParams(**GREEDY))
    assert assert_matches(tiny_reference, results, tolerance=tolerance) > 1e-4


def test_the_comparison_notices_another_model(shared_llm, tmp_path):
    results = shared_llm.generate("Hello", SamplingParams(**GREEDY))
    with pytest.raises(AssertionError, match="differ"):
        assert_matches(reference_model(tiny_checkpoint(tmp_path, seed=1)), results)
