import pytest

from corellm import LLM, SamplingParams
from corellm.testing import assert_matches, check_plugin, reference_model, tiny_checkpoint


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_check(device):
    check_plugin("mistral", device=device)


def test_no_window():
    check_plugin("mistral", checks=["logits"], hf_overrides={"sliding_window": None})


def test_a_window_in_some_layers(tmp_path):
    """transformers' Auto classes load such a checkpoint as a Ministral."""
    kinds = ["sliding_attention", "full_attention"]
    folder = tiny_checkpoint(tmp_path, "mistral", sliding_window=5, layer_types=kinds)
    with LLM(folder, device="cpu") as llm:
        results = llm.generate([list(range(30))], SamplingParams(logprobs=2, prompt_logprobs=2))
    assert_matches(reference_model(folder), results, tolerance=1e-4)
