"""`hf_overrides`, as transformers' config objects then have them."""

import json
from operator import attrgetter

import pytest
import transformers

from corellm._checkpoint import Checkpoint, Hub

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
OLD_GEMMA = {"model_type": "gemma3_text", "rope_theta": 300.0, "rope_local_base_freq": 20.0}


def config_of(folder, stored, overrides):
    if isinstance(stored, str):
        stored = json.loads(transformers.AutoConfig.for_model(stored).to_json_string())
    (folder / "config.json").write_text(json.dumps(stored | {"architectures": ["Model"]}))
    return Checkpoint(str(folder), Hub(), None, overrides).config


@pytest.mark.parametrize(
    ("stored", "overrides", "path", "wanted"),
    [
        ("qwen3_5", {"dtype": "float16"}, "dtype", "torch.float16"),
        ("qwen3_5", {"mamba_ssm_dtype": "float16"}, "text_config.mamba_ssm_dtype", "float16"),
        (
            {"model_type": "qwen3", "dtype": "float32"},
            {"torch_dtype": "float16"},
            "dtype",
            "float16",
        ),
        ("qwen3_vl", {"tie_word_embeddings": True}, "tie_word_embeddings", "True"),
        ("qwen3_vl", {"text_config": {"tie_word_embeddings": True}}, "tie_word_embeddings", "True"),
        ("qwen3_5", {"partial_rotary_factor": 0.5}, "text_config.rope_parameters", "factor': 0.5"),
        ("qwen3_5", {"rope_scaling": YARN}, "text_config.rope_parameters", "factor': 0.25"),
        (
            {"model_type": "qwen3", "rope_scaling": YARN},
            {"rope_scaling": {"factor": 8.0}},
            "rope_parameters",
            "'yarn', 'factor': 8.0",
        ),
        (
            OLD_GEMMA | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
            {"rope_parameters": {"sliding_attention": {"rope_type": "default", "rope_theta": 5.0}}},
            "rope_parameters",
            "'linear', 'factor': 8.0, 'rope_theta': 300.0",
        ),
    ],
)
def test_an_override_takes_effect(tmp_path, stored, overrides, path, wanted):
    assert wanted in str(attrgetter(path)(config_of(tmp_path, stored, overrides)))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"rope_scaling": {"factor": 8.0}}, "need a rope_type"),
        ({"use_sliding_window": True, "sliding_window": 8}, "Give layer_types too"),
    ],
)
def test_one_that_would_do_nothing_is_refused(tmp_path, overrides, message):
    with pytest.raises(ValueError, match=message):
        config_of(tmp_path, "qwen3", overrides)
