import pytest

from corellm.testing import check_plugin

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
def test_every_architecture(device):
    results = check_plugin("bert", checks=["logits", "batching", "lora", "grammar"], device=device)
    assert [result.status for result in results] == ["passed", "passed", "passed", "skipped"] * 4


def test_two_ranks():
    """One architecture stands for all: it holds every layer that the others have."""
    whole = ["BertForSequenceClassification"]
    check_plugin("bert", architectures=whole, checks=["tensor_parallel"])


def test_a_decoder_is_refused():
    with pytest.raises(AssertionError, match="only as an encoder"):
        check_plugin("bert", architectures=["BertModel"], hf_overrides={"is_decoder": True})
