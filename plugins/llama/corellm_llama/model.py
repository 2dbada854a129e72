"""Llama, and the models that share its architecture, such as SmolLM2."""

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


class LlamaForCausalLM(CausalLM):
    def __init__(self, context: LayerContext, config: Any) -> None:
        def layer(index: int, rotary: Rotary) -> DecoderLayer:
            bias = config.attention_bias
            attention = SelfAttention(context, config, rotary, qkv_bias=bias, output_bias=bias)
            mlp = GatedMLP(context, config, bias=config.mlp_bias)
            return DecoderLayer(context, config, attention, mlp)

        super().__init__(context, config, Decoder(context, config, layer))
