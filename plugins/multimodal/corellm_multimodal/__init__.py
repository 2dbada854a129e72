"""Runs models that take images, video or sound. docs/images.md explains how."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from corellm.plugins import MediaProcessor, hookimpl
from corellm_multimodal._options import Options

REQUIRES_CONTRACT = 5
_ARCHITECTURES = {
    "idefics3": "Idefics3ForConditionalGeneration",
    "llava": "LlavaForConditionalGeneration",
    "qwen2_5_vl": "Qwen2_5_VLForConditionalGeneration",
    "qwen2_audio": "Qwen2AudioForConditionalGeneration",
    "qwen2_vl": "Qwen2VLForConditionalGeneration",
    "qwen3_5": "Qwen3_5ForConditionalGeneration",
    "qwen3_5_moe": "Qwen3_5MoeForConditionalGeneration",
    "qwen3_vl": "Qwen3VLForConditionalGeneration",
}
_EXTRA = "PIL", "av"


@hookimpl
def corellm_engine_options() -> type:
    return Options


@hookimpl
def corellm_register_models(register: Callable[..., None]) -> None:
    for architecture in _ARCHITECTURES.values():
        register(architecture, "corellm_multimodal._model:Multimodal", default=True)


@hookimpl
def corellm_input_processor(
    config: Any, folder: Path, tokenizer: Any, options: Options
) -> MediaProcessor | None:
    if config.model_type not in _ARCHITECTURES:
        return None
    config.language_model_only = options.is_text_only(config) or tokenizer is None
    has_processor = any(folder.glob("*processor_config.json"))
    if tokenizer is None or (config.language_model_only and not has_processor):
        return None
    try:
        from corellm_multimodal._processor import Processor
    except ModuleNotFoundError as error:
        if error.name not in _EXTRA:
            raise
        raise ValueError(
            "This model needs the extra corellm[multimodal]: pip install pillow av"
        ) from error
    return Processor(config, folder, tokenizer, options)
