import pytest

from corellm import LLM, SamplingParams
from corellm.testing import assert_matches, reference_model, tiny_checkpoint

LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}


@pytest.mark.parametrize(
    "config",
    [
        {"rope_parameters": LLAMA3, "tie_word_embeddings": True},
        {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"},
    ],
    ids=["llama 3", "biases"],
)
def test_matches_transformers(tmp_path, config):
    folder = tiny_checkpoint(tmp_path, "llama", **config)
    params = SamplingParams(temperature=0, logprobs=2, prompt_logprobs=2)
    with LLM(folder, device="cpu") as llm:
        results = llm.generate(["Hi", "A prompt that outruns the original context."], params)
    assert_matches(reference_model(folder), results, tolerance=1e-4, greedy_among=258)
