"""Qwen2 and Qwen2.5: biases on the queries, keys and values, and optional sliding windows."""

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


class Qwen2ForCausalLM(CausalLM):
    def __init__(self, context: LayerContext, config: Any) -> None:
        def layer(index: int, rotary: Rotary) -> DecoderLayer:
            slides = config.layer_types[index] == "sliding_attention"
            window = config.sliding_window if slides else None
            attention = SelfAttention(context, config, rotary, qkv_bias=True, window=window)
            return DecoderLayer(context, config, attention, GatedMLP(context, config))

        super().__init__(context, config, Decoder(context, config, layer))
