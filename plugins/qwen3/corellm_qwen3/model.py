"""Qwen3's dense models: a norm on each query and key head, and optional sliding windows."""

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


class Qwen3ForCausalLM(CausalLM):
    def __init__(self, context: LayerContext, config: Any) -> None:
        def layer(index: int, rotary: Rotary) -> DecoderLayer:
            slides = config.layer_types[index] == "sliding_attention"
            attention = SelfAttention(
                context,
                config,
                rotary,
                qkv_bias=config.attention_bias,
                output_bias=config.attention_bias,
                head_norms=True,
                window=config.sliding_window if slides else None,
            )
            return DecoderLayer(context, config, attention, GatedMLP(context, config))

        super().__init__(context, config, Decoder(context, config, layer))
