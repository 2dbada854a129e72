import pytest

from corellm.testing import check_plugin


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_check(device):
    check_plugin("qwen2", device=device)


@pytest.mark.parametrize(
    "config",
    [{"use_sliding_window": False, "max_window_layers": 1}, {"max_window_layers": 2}],
    ids=["a window that is switched off", "windows from a layer on"],
)
def test_other_settings(config):
    check_plugin("qwen2", checks=["logits"], hf_overrides=config)
