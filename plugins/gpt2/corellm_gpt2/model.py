"""GPT-2: learned positions, layer norms, and matrices that are stored transposed."""

from typing import Any

from torch import Tensor, nn

from corellm.layers import (
    Attention,
    Batch,
    CausalLM,
    ColumnLinear,
    Embedding,
    LayerContext,
    OutputHead,
    QKVLinear,
    RowLinear,
)


class Block(nn.Module):
    def __init__(self, context: LayerContext, config: Any, index: int) -> None:
        super().__init__()
        hidden, heads, inner = config.n_embd, config.n_head, config.n_inner or 4 * config.n_embd
        dim, activation = hidden // heads, config.activation_function
        scale = dim**-0.5 if config.scale_attn_weights else 1
        scale /= index + 1 if config.scale_attn_by_inverse_layer_idx else 1
        self.ln_1 = nn.LayerNorm(hidden, config.layer_norm_epsilon)
        self.attn: Any = nn.Module()  # only for the checkpoint's names
        self.attn.c_attn = QKVLinear(
            context, hidden, heads, heads, dim, bias=True, stored_fused=True
        )
        self.attn.attention = Attention(context, heads, heads, dim, scale=scale)
        self.attn.c_proj = RowLinear(context, hidden, hidden, bias=True)
        self.ln_2 = nn.LayerNorm(hidden, config.layer_norm_epsilon)
        self.mlp: Any = nn.Module()
        self.mlp.c_fc = ColumnLinear(context, hidden, inner, bias=True, activation=activation)
        self.mlp.c_proj = RowLinear(context, inner, hidden, bias=True)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        mixed = self.attn.attention(self.attn.c_attn(x, norm=self.ln_1), batch)
        x = self.attn.c_proj(mixed, residual=x)
        return self.mlp.c_proj(self.mlp.c_fc(x, norm=self.ln_2), residual=x)


class Transformer(nn.Module):
    def __init__(self, context: LayerContext, config: Any) -> None:
        super().__init__()
        self.wte = Embedding(context, config.vocab_size, config.n_embd)
        self.wpe = Embedding(context, config.n_positions, config.n_embd)
        self.h = nn.ModuleList(Block(context, config, index) for index in range(config.n_layer))
        self.ln_f = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        x = x + self.wpe(batch.positions)
        for block in self.h:
            x = block(x, batch)
        return self.ln_f(x)


class GPT2LMHeadModel(CausalLM):
    ignored_weights = (r".*\.attn\.(masked_)?bias",)  # the causal mask

    def __init__(self, context: LayerContext, config: Any) -> None:
        super().__init__(context, config)
        self.transformer = Transformer(context, config)
        tied = self.transformer.wte if config.tie_word_embeddings else None
        self.lm_head = OutputHead(context, config.n_embd, config.vocab_size, tied_to=tied)

    def convert_weight(self, name: str, tensor: Tensor) -> Tensor:
        return tensor.t() if ".c_" in name else tensor

    def embed(self, token_ids: Tensor) -> Tensor:
        return self.transformer.wte(token_ids)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return self.transformer(x, batch)
