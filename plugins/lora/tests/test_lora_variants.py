"""Every kind of adapter gives the log-probabilities of PEFT's unmerged float32 model."""


import pytest


def test_a_variant_matches_peft_beside_other_adapters_and_the_base_model(
    lora_llm, check, variants, base, variant
):
    adapter = variants[variant]
    check(lora_llm, [adapter, base, variants["dora"], adapter, variants["rslora"]])
    with pytest.raises(AssertionError, match="differ"):  # so the adapter is not too weak to show
        check(lora_llm, [type(base)(None, adapter.reference)], tolerance=0.05)


def test_every_variant_matches_peft_on_two_ranks(start, check, variants, base):
    with start(tensor_parallel_size=2, max_loras=5) as llm:
        check(llm, [base, *variants.values(), base])
