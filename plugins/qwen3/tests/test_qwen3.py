import pytest

from corellm.testing import check_plugin


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_check(device):
    check_plugin("qwen3", device=device)


def test_as_many_kv_heads_as_heads():
    check_plugin("qwen3", checks=["logits"], hf_overrides={"num_key_value_heads": 4})
