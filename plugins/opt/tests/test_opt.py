import pytest

from corellm.testing import check_plugin


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_check(device):
    check_plugin("opt", device=device)


@pytest.mark.parametrize(
    "config",
    [
        {"enable_bias": False, "layer_norm_elementwise_affine": False},
        {"_remove_final_layer_norm": True, "activation_function": "gelu"},
    ],
)
def test_other_settings(config):
    check_plugin("opt", checks=["logits"], hf_overrides=config)
