"""OPT: learned positions, and layer norms before each block or, in the 350M model, after it."""

from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from corellm.layers import (
    Attention,
    Batch,
    CausalLM,
    ColumnLinear,
    Embedding,
    Group,
    LayerContext,
    OutputHead,
    QKVLinear,
    RowLinear,
)

_FIRST_POSITION = 2  # the row of the position table that a text begins at


def _norm(config: Any) -> nn.Module:
    return nn.LayerNorm(config.hidden_size, elementwise_affine=config.layer_norm_elementwise_affine)


def _resize(context: LayerContext, inputs: int, outputs: int) -> nn.Module:
    """Whole on every rank, as an nn.Linear would be, but within reach of adapters."""
    if inputs == outputs:
        return nn.Identity()
    return ColumnLinear(replace(context, group=Group()), inputs, outputs)


class Layer(nn.Module):
    def __init__(self, context: LayerContext, config: Any) -> None:
        super().__init__()
        hidden, heads, bias = config.hidden_size, config.num_attention_heads, config.enable_bias
        dim, activation = hidden // heads, config.activation_function
        self.self_attn: Any = nn.Module()  # only for the checkpoint's names
        self.self_attn.qkv_proj = QKVLinear(context, hidden, heads, heads, dim, bias=bias)
        self.self_attn.attention = Attention(context, heads, heads, dim)
        self.self_attn.out_proj = RowLinear(context, hidden, hidden, bias=bias)
        self.self_attn_layer_norm = _norm(config)
        self.fc1 = ColumnLinear(context, hidden, config.ffn_dim, bias=bias, activation=activation)
        self.fc2 = RowLinear(context, config.ffn_dim, hidden, bias=bias)
        self.final_layer_norm = _norm(config)
        self.norms_first = config.do_layer_norm_before

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        block, first, second = self.self_attn, self.self_attn_layer_norm, self.final_layer_norm
        if self.norms_first:
            x = block.out_proj(block.attention(block.qkv_proj(x, norm=first), batch), residual=x)
            return self.fc2(self.fc1(x, norm=second), residual=x)
        x = first(block.out_proj(block.attention(block.qkv_proj(x), batch), residual=x))
        return second(self.fc2(self.fc1(x), residual=x))


class Decoder(nn.Module):
    def __init__(self, context: LayerContext, config: Any) -> None:
        super().__init__()
        hidden, outer = config.hidden_size, config.word_embed_proj_dim
        positions = config.max_position_embeddings + _FIRST_POSITION
        self.embed_tokens = Embedding(context, config.vocab_size, outer)
        self.embed_positions = Embedding(context, positions, hidden)
        self.project_in = _resize(context, outer, hidden)
        self.layers = nn.ModuleList(Layer(context, config) for _ in range(config.num_hidden_layers))
        ends_in_norm = config.do_layer_norm_before and not config._remove_final_layer_norm
        self.final_layer_norm = _norm(config) if ends_in_norm else nn.Identity()
        self.project_out = _resize(context, hidden, outer)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        x = self.project_in(x) + self.embed_positions(batch.positions + _FIRST_POSITION)
        for layer in self.layers:
            x = layer(x, batch)
        return self.project_out(self.final_layer_norm(x))


class OPTForCausalLM(CausalLM):
    def __init__(self, context: LayerContext, config: Any) -> None:
        super().__init__(context, config)
        decoder = Decoder(context, config)
        self.model: Any = nn.ModuleDict({"decoder": decoder})
        tied = decoder.embed_tokens if config.tie_word_embeddings else None
        width = config.word_embed_proj_dim
        self.lm_head = OutputHead(context, width, config.vocab_size, tied_to=tied)

    def embed(self, token_ids: Tensor) -> Tensor:
        return self.model.decoder.embed_tokens(token_ids)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return self.model.decoder(x, batch)
