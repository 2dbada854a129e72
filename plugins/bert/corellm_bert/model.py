"""BERT: bidirectional attention, learned positions, and a layer norm after each block."""

import re
from typing import Any

from torch import Tensor, nn

from corellm.errors import ModelLoadError
from corellm.layers import (
    Attention,
    Batch,
    ColumnLinear,
    Embedding,
    Encoder,
    LayerContext,
    QKVLinear,
    RowLinear,
)


def _named(**modules: nn.Module) -> Any:
    """A level of the checkpoint's names."""
    return nn.ModuleDict(modules)


class Output(nn.Module):
    def __init__(self, context: LayerContext, config: Any, inputs: int) -> None:
        super().__init__()
        self.dense = RowLinear(context, inputs, config.hidden_size, bias=True)
        self.LayerNorm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        return self.LayerNorm(self.dense(x, residual))


class Layer(nn.Module):
    def __init__(self, context: LayerContext, config: Any) -> None:
        super().__init__()
        hidden, inner = config.hidden_size, config.intermediate_size
        heads, names = config.num_attention_heads, ("query", "key", "value")
        dim = hidden // heads
        self.attention = nn.Module()
        self.attention.self = _named(
            qkv=QKVLinear(context, hidden, heads, heads, dim, bias=True, names=names),
            attention=Attention(context, heads, heads, dim, causal=False),
        )
        self.attention.output = Output(context, config, hidden)
        widen = ColumnLinear(context, hidden, inner, bias=True, activation=config.hidden_act)
        self.intermediate = _named(dense=widen)
        self.output = Output(context, config, inner)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        block: Any = self.attention
        x = block.output(block.self.attention(block.self.qkv(x), batch), x)
        return self.output(self.intermediate.dense(x), x)


class BertModel(Encoder):
    ignored_weights = (r"(bert\.)?(embeddings\.position_ids|pooler\..*)", r"cls\..*")

    def __init__(self, context: LayerContext, config: Any) -> None:
        super().__init__(context, config)
        if (
            config.is_decoder
            or getattr(config, "position_embedding_type", "absolute") != "absolute"
        ):
            raise ModelLoadError("BERT runs only as an encoder, and only with absolute positions.")
        hidden = config.hidden_size
        embeddings = _named(
            word_embeddings=Embedding(context, config.vocab_size, hidden),
            position_embeddings=Embedding(context, config.max_position_embeddings, hidden),
            token_type_embeddings=nn.Embedding(config.type_vocab_size, hidden),
            LayerNorm=nn.LayerNorm(hidden, config.layer_norm_eps),
        )
        layers = nn.ModuleList(Layer(context, config) for _ in range(config.num_hidden_layers))
        self.bert = _named(embeddings=embeddings, encoder=_named(layer=layers))

    def rename_weight(self, name: str) -> str:
        return re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", name))

    def embed(self, token_ids: Tensor) -> Tensor:
        return self.bert.embeddings.word_embeddings(token_ids)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        tables = self.bert.embeddings
        x = x + tables.token_type_embeddings(batch.token_types)
        x = tables.LayerNorm(x + tables.position_embeddings(batch.positions))
        for layer in self.bert.encoder.layer:
            x = layer(x, batch)
        return x


class BertForTokenClassification(BertModel):
    def __init__(self, context: LayerContext, config: Any) -> None:
        super().__init__(context, config)
        self.classifier = nn.Linear(config.hidden_size, config.num_labels)

    def classify(self, hidden: Tensor) -> Tensor:
        return self.classifier(hidden)


class BertForSequenceClassification(BertForTokenClassification):
    def __init__(self, context: LayerContext, config: Any) -> None:
        super().__init__(context, config)
        self.bert.pooler = _named(dense=nn.Linear(config.hidden_size, config.hidden_size))

    def classify(self, hidden: Tensor) -> Tensor:
        return self.classifier(self.bert.pooler.dense(hidden).tanh())
