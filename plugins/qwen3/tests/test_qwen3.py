import pytest

from corellm import LLM, SamplingParams
from corellm.testing import assert_matches, reference_model, tiny_checkpoint


@pytest.mark.parametrize(
    "config",
    [
        {"head_dim": 32, "tie_word_embeddings": True},
        {"attention_bias": True, "num_key_value_heads": 4},
        {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},
    ],
    ids=["wide heads", "biases", "sliding window"],
)
def test_matches_transformers(tmp_path, config):
    folder = tiny_checkpoint(tmp_path, "qwen3", **config)
    params = SamplingParams(temperature=0, logprobs=2, prompt_logprobs=2)
    with LLM(folder, device="cpu", max_num_batched_tokens=16) as llm:
        results = llm.generate(["Hi", "A prompt that is longer than the window."], params)
    assert_matches(reference_model(folder), results, tolerance=1e-4, greedy_among=258)
