"""Mistral: a sliding window in every layer, unless the config has none or lists the layers."""

from typing import Any

from corellm.layers import (
    CausalLM,
    Decoder,
    DecoderLayer,
    GatedMLP,
    LayerContext,
    Rotary,
    SelfAttention,
)


class MistralForCausalLM(CausalLM):
    def __init__(self, context: LayerContext, config: Any) -> None:
        kinds = getattr(config, "layer_types", None)

        def layer(index: int, rotary: Rotary) -> DecoderLayer:
            slides = not kinds or kinds[index] == "sliding_attention"
            window = config.sliding_window if slides else None
            attention = SelfAttention(context, config, rotary, window=window)
            return DecoderLayer(context, config, attention, GatedMLP(context, config))

        super().__init__(context, config, Decoder(context, config, layer))
