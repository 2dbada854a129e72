import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import GptOssConfig
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from corellm import LLM, SamplingParams
from corellm.errors import ModelLoadError
from corellm.layers import projections
from corellm.testing import assert_matches, check_plugin, reference_model, tiny_checkpoint

PROMPTS = [list(range(40, 70)), [5, 6]]
GREEDY = SamplingParams(temperature=0, max_tokens=8, logprobs=2, prompt_logprobs=2, ignore_eos=True)
# Older releases of transformers have no such setting, and always clamp at 7.
LIMIT = {"swiglu_limit": 1.0} if hasattr(GptOssConfig(), "swiglu_limit") else {}
SHAPE = {"num_local_experts": 3, "num_experts_per_tok": 2, "sliding_window": 5} | LIMIT
DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@DEVICES
def test_every_check(device):
    check_plugin("gpt_oss", device=device, hf_overrides=LIMIT)


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """Experts in MXFP4 as OpenAI stores them, and the model that transformers decodes from that."""
    folder = tiny_checkpoint(tmp_path_factory.mktemp("mxfp4"), "gpt_oss", **SHAPE)
    reference, tensors = reference_model(folder), load_file(folder / "model.safetensors")
    torch.manual_seed(0)
    for name, parameter in reference.named_parameters():
        if ".experts." in name and name.endswith("_proj"):
            count, inputs, outputs = tensors.pop(name).shape
            blocks = torch.randint(256, (count, outputs, inputs // 32, 16), dtype=torch.uint8)
            scales = torch.randint(121, 124, blocks.shape[:3], dtype=torch.uint8)
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            parameter.data = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    skipped = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"]
    config["quantization_config"] = {"quant_method": "mxfp4", "modules_to_not_convert": skipped}
    (folder / "config.json").write_text(json.dumps(config))
    return folder, reference


@DEVICES
def test_mxfp4_experts_stay_packed(published, device):
    def packed(model):
        every = projections(model, experts=True)
        return {".experts." in part.name for layer, part in every if layer.storage is not None}

    folder, reference = published
    options = {"device": device, "dtype": "float32", "max_model_len": 64}
    with LLM(folder, gpu_memory_utilization=0.05, **options) as llm:
        assert_matches(reference, llm.generate(PROMPTS, GREEDY), greedy_among=258)
        assert llm.apply_model(packed) == [{True}]


def test_a_wrong_stack_is_named(published):
    with pytest.raises(ModelLoadError, match=r"experts\.down_proj_bias has shape \[3, 64\]"):
        LLM(published[0], device="cpu", hf_overrides={"num_local_experts": 4})
