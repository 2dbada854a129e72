import pytest

from corellm.testing import check_plugin

LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_check(device):
    check_plugin("llama", device=device)


@pytest.mark.parametrize("config", [{"rope_parameters": LLAMA3}, {"hidden_act": "gelu"}])
def test_other_settings(config):
    check_plugin("llama", checks=["logits"], hf_overrides=config)
