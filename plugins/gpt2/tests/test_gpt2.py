import pytest

from corellm import LLM, SamplingParams
from corellm.testing import assert_matches, check_plugin, reference_model

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
def test_every_check(device):
    check_plugin("gpt2", device=device)


def test_other_settings():
    config = {"scale_attn_weights": False, "n_inner": None, "activation_function": "relu"}
    check_plugin("gpt2", checks=["logits"], hf_overrides=config)


@pytest.mark.parametrize("device", DEVICES)
def test_real_weights(device):
    """The first run downloads 550 MB."""
    name, texts = "openai-community/gpt2", ["The Eiffel Tower is in the city of", "def main():\n"]
    params = SamplingParams(temperature=0, max_tokens=8, logprobs=3, prompt_logprobs=3)
    small = {"max_num_batched_tokens": 8, "num_gpu_blocks_override": 8, "max_model_len": 64}
    with LLM(name, device=device, dtype="float32", **small) as llm:
        results = llm.generate(texts, params)
    assert results[0]["text"].startswith(" Paris")
    assert_matches(reference_model(name), results, tolerance=5e-4, greedy_among=50257)
