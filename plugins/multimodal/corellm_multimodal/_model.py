"""One of corellm's decoders, behind transformers' own encoder and projector."""

import copy
import importlib.util
import pkgutil
import re
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming

from corellm.errors import ModelLoadError
from corellm.layers import CausalLM, LayerContext, upload
from corellm_multimodal._options import placeholder_ids
from corellm_multimodal._tower import decoder_inputs, without_decoder
from corellm_multimodal._windows import see

_QWEN2, _QWEN3 = "corellm_qwen2.model:Qwen2ForCausalLM", "corellm_qwen3.model:Qwen3ForCausalLM"
_DECODERS = {
    "llama": "corellm_llama.model:LlamaForCausalLM",
    "mistral": "corellm_mistral.model:MistralForCausalLM",
    **dict.fromkeys(["qwen2", "qwen2_vl_text", "qwen2_5_vl_text"], _QWEN2),
    **dict.fromkeys(["qwen3", "qwen3_vl_text"], _QWEN3),
    "qwen3_5_text": "corellm_qwen3_5.model:Qwen3_5ForCausalLM",
    "qwen3_5_moe_text": "corellm_qwen3_5.model:Qwen3_5MoeForCausalLM",
}
_DECODER = re.compile(r"^model\.(language_model|text_model)\.")


class Multimodal(CausalLM):
    """The decoder has its usual names. All else is under `tower`, whole on every rank."""

    def __init__(self, context: LayerContext, config: Any) -> None:
        super().__init__(context, config)
        decoder = _decoder(context, config)
        self.model, self.lm_head = decoder.model, decoder.lm_head
        self.ignored_weights = decoder.ignored_weights  # type: ignore[misc]
        self._device, self._placeholders = context.device, [*placeholder_ids(config).values()]
        whole = without_decoder(config, context.device, context.dtype)
        rules = get_model_conversion_mapping(whole)
        self._renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        self._parts = {name for name, _ in whole.base_model.named_children()}
        levels = getattr(getattr(config, "vision_config", None), "deepstack_visual_indexes", ())
        self._encodes = context.stage.layers(config.text_config).start < max(1, len(levels))
        # A draft model sees only text. So does a pipeline stage that comes after all the levels.
        if getattr(config, "language_model_only", True) or not self._encodes:
            self.ignored_weights += (r"tower\..*",)  # type: ignore[misc]
            return
        self.tower = whole.base_model
        self.ignored_weights += (r"tower\..*\.position_ids",)  # type: ignore[misc]
        for level, layer in enumerate(self.model.layers[: len(levels)]):
            layer.register_forward_hook(partial(_add_level, level))

    def rename_weight(self, name: str) -> str:
        for rule in self._renamings:
            name, _ = rule.rename_source_key(name)
        name = _DECODER.sub("model.", name)
        is_tower = name.startswith("model.") and name.split(".")[1] in self._parts
        return "tower" + name.removeprefix("model") if is_tower else name

    def encode(self, payload: dict[str, Tensor]) -> dict[str, Tensor]:
        if not self._encodes:
            return {}
        inputs, dtype = {n: upload(t, self._device) for n, t in payload.items()}, self.tower.dtype
        inputs = {n: t.to(dtype) if t.is_floating_point() else t for n, t in inputs.items()}
        ids = payload["input_ids"][0]
        is_item = upload(torch.isin(ids, ids.new_tensor(self._placeholders)), self._device)
        if self.tower.config.model_type == "qwen2_5_vl":
            kind, more = ("image", "") if "pixel_values" in inputs else ("video", "_videos")
            grid = payload[f"{kind}_grid_thw"][0]
            seen = see(self.tower.visual, inputs[f"pixel_values{more}"], grid)
            embeds = seen[(is_item.cumsum(0) - 1).clamp_(min=0)] * is_item[:, None]
            return {"embeds": embeds, "has_embeds": is_item}
        reached = decoder_inputs(self.tower, inputs)
        embeds = reached["inputs_embeds"][0]
        named = {"embeds": embeds, "has_embeds": is_item}
        if levels := reached.get("deepstack_visual_embeds"):
            named["levels"] = embeds.new_zeros(len(ids), len(levels), embeds.shape[1])
            named["levels"][is_item] = torch.stack(levels, dim=1)
        return named


def _add_level(level: int, layer: nn.Module, args: Any, x: Tensor) -> Tensor:
    """Qwen3-VL adds what several of its encoder's layers see, behind the decoder's first layers."""
    levels = args[1].inputs.get("levels")
    return x if levels is None else x + levels[:, level]


def _decoder(context: LayerContext, config: Any) -> CausalLM:
    text = copy.deepcopy(config.text_config)
    if text.model_type not in _DECODERS:
        raise ModelLoadError(
            f"Its decoder has the type {text.model_type!r}. These are supported behind an encoder: "
            f"{', '.join(_DECODERS)}."
        )
    text.tie_word_embeddings = getattr(config, "tie_word_embeddings", False)
    if text.model_type == "qwen3_vl_text":  # Its config leaves these to transformers' code.
        text.rope_parameters = {"mrope_section": [24, 20, 20]} | text.rope_parameters
        text.rope_parameters["mrope_interleaved"] = True
        text.layer_types = ["full_attention"] * text.num_hidden_layers
    elif text.model_type.startswith("qwen3_5"):
        text.rope_parameters = {"mrope_section": [11, 11, 10]} | text.rope_parameters
        text.rope_parameters["mrope_interleaved"] = True
    elif text.model_type.endswith("vl_text"):
        text.rope_parameters = {"mrope_section": [16, 24, 24]} | text.rope_parameters
    package = (name := _DECODERS[text.model_type]).partition(".")[0]
    if importlib.util.find_spec(package) is None:
        raise ModelLoadError(f"Its decoder is in the plugin {package}, which is not installed.")
    return pkgutil.resolve_name(name)(context, text)
