"""EAGLE and EAGLE-3 heads, as their authors and the speculators library store them."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from corellm.errors import ModelLoadError
from corellm.layers import (
    Batch,
    ColumnLinear,
    Decoder,
    Embedding,
    GatedMLP,
    LayerContext,
    OutputHead,
    QKVLinear,
    RMSNorm,
    Rotary,
    SelfAttention,
)
from corellm.plugins import DraftRuntime, EngineInfo
from corellm_spec_decode._head import Head

_Shapes = Mapping[str, Sequence[int]]
_LAYER = re.compile(r"^(model\.)?(midlayer|transformer|layers\.0)\.")


def _own_name(name: str) -> str:
    return _LAYER.sub("", name).removeprefix("model.").replace("fusion_fc.", "fc.")


class _Eagle(Head):
    """What both kinds have: one of Llama's layers, and perhaps tables of their own."""

    ignored_weights = r".*rotary_emb\.inv_freq", "t2d"

    def __init__(
        self,
        engine: EngineInfo,
        runtime: DraftRuntime,
        context: LayerContext,
        config: Any,
        shapes: _Shapes | None,
    ) -> None:
        self._stored = stored = {_own_name(name): shape for name, shape in (shapes or {}).items()}
        self._settings = own = config
        if inner := getattr(config, "transformer_layer_config", None):
            self._settings = own = transformers.AutoConfig.for_model(
                **{"model_type": "llama"} | inner
            )
        target = engine.config.get_text_config()
        theirs = [getattr(config, "target_hidden_size", None) or own.hidden_size, own.vocab_size]
        if theirs[0] != target.hidden_size or theirs[1] != engine.vocab_size:
            raise ModelLoadError(
                f"The head is for a model whose hidden size and vocabulary are {theirs}, and those "
                f"of {engine.model} are {[target.hidden_size, engine.vocab_size]}."
            )
        if own.num_hidden_layers != 1:
            raise ModelLoadError(
                f"An EAGLE head has one layer, and this has {own.num_hidden_layers}. For a whole "
                "model, use the method 'draft_model'."
            )
        super().__init__(context, engine, runtime, own.hidden_size)
        dim = getattr(own, "head_dim", None) or own.hidden_size // own.num_attention_heads
        self.self_attn = SelfAttention(
            context,
            own,
            Rotary(context, own, dim),
            qkv_bias="self_attn.q_proj.bias" in stored,
            output_bias="self_attn.o_proj.bias" in stored,
            head_norms="self_attn.q_norm.weight" in stored,
            window=_window(own),
        )
        self.post_attention_layernorm = RMSNorm(context, own.hidden_size, own.rms_norm_eps)
        self.mlp = GatedMLP(context, own)
        self.choices = getattr(config, "draft_vocab_size", None) or engine.vocab_size
        if "embed_tokens.weight" in stored or own.hidden_size != target.hidden_size:
            self.embed_tokens = Embedding(context, own.vocab_size, own.hidden_size)
        else:
            self.share_embedding()
        if "lm_head.weight" in stored or self.choices != engine.vocab_size:
            self.lm_head = OutputHead(context, own.hidden_size, self.choices)
        else:
            self.share_output_head()
        self.finish(context, config, target)

    def finish(self, context: LayerContext, config: Any, target: Any) -> None:
        raise NotImplementedError

    def rename_weight(self, name: str) -> str:
        return _own_name(name)

    def run_layer(self, x: Tensor, residual: Tensor, batch: Batch) -> Tensor:
        if self.only_caches:
            layer = self.self_attn
            layer.attention.remember(layer.qkv_proj(x), batch, layer.query_and_key_norms)
            return residual
        x = self.self_attn(x, batch, residual=residual)
        return self.mlp(x, self.post_attention_layernorm, x)


class Eagle(_Eagle):
    """It reads the target's last hidden state."""

    def finish(self, context: LayerContext, config: Any, target: Any) -> None:
        if "hidden_norm.weight" in self._stored:
            raise ModelLoadError("This is an EAGLE-3 head. Use the method 'eagle3'.")
        hidden = self._settings.hidden_size
        self.fc = ColumnLinear(context, 2 * hidden, hidden, bias="fc.bias" in self._stored)

    def predict(self, states: Tensor, embedded: Tensor, batch: Batch) -> Tensor:
        x = self.fc(torch.cat([embedded, states], dim=1))
        return self.run_layer(x, x, batch)


class Eagle3(_Eagle):
    """It reads what enters three of the target's layers, and may know only the commonest tokens."""

    def finish(self, context: LayerContext, config: Any, target: Any) -> None:
        if self._stored and "hidden_norm.weight" not in self._stored:
            raise ModelLoadError("This is no EAGLE-3 head. For an earlier one, use 'eagle'.")
        if not isinstance(self._target_layer("model"), Decoder):
            raise ValueError(
                "speculative_config: an EAGLE-3 head reads the layers of corellm.layers.Decoder, "
                "and this model is not built from that. Use 'ngram' or 'draft_model'."
            )
        own, attention = self._settings, self.self_attn
        hidden, self._taps = own.hidden_size, _tapped_layers(config, target.num_hidden_layers)
        for index in self._taps:
            if index < target.num_hidden_layers:
                layer = self._target_layer(f"model.layers.{index}")
                layer.register_forward_pre_hook(partial(_copy_input, f"layer {index}"))
            else:
                layer = self._target_layer(f"model.layers.{index - 1}")
                layer.register_forward_hook(partial(_copy_output, f"layer {index}"))
        self.fc = ColumnLinear(context, len(self._taps) * target.hidden_size, hidden)
        self.input_norm: nn.Module = nn.Identity()
        if "input_norm.weight" in self._stored:
            width = len(self._taps) * target.hidden_size
            self.input_norm = RMSNorm(context, width, own.rms_norm_eps)
        self.fc_norm = nn.ModuleList(
            RMSNorm(context, target.hidden_size, own.rms_norm_eps)
            if "fc_norm.0.weight" in self._stored
            else nn.Identity()
            for _ in self._taps
        )
        self._hands_on_normal = getattr(config, "norm_output", False)
        heads = (
            attention.attention.heads,
            attention.attention.kv_heads,
            attention.attention.head_dim,
        )
        has_bias = attention.qkv_proj.bias is not None
        attention.qkv_proj = QKVLinear(context, 2 * hidden, *heads, bias=has_bias)
        self.input_layernorm, self.hidden_norm, self.norm = (
            RMSNorm(context, hidden, own.rms_norm_eps) for _ in range(3)
        )
        self._norms_residual = getattr(config, "norm_before_residual", own is not config)
        self._vocab_size = own.vocab_size
        if self.choices != own.vocab_size or "d2t" in self._stored:
            # What must be added to each of its own ids to get the target's.
            self.d2t = context.parameter(self.choices, dtype=torch.int64)
        self._ids = torch.arange(self.choices, device=context.device)

    def convert_weight(self, name: str, tensor: Tensor) -> Tensor:
        if name == "d2t" and tensor.shape == self._ids.shape:
            ids = tensor.long() + self._ids.cpu()
            if ids.min() < 0 or ids.max() >= self._vocab_size:
                raise ModelLoadError(
                    f"d2t names ids outside the {self._vocab_size} that there are."
                )
            return tensor.long()
        return tensor

    def read(self, outputs: Mapping[str, Tensor]) -> Tensor:
        pairs = zip(self._taps, self.fc_norm, strict=True)
        every = torch.cat([norm(outputs[f"layer {index}"]) for index, norm in pairs], dim=1)
        return self.fc(self.input_norm(every))

    def predict(self, states: Tensor, embedded: Tensor, batch: Batch) -> Tensor:
        normal = self.hidden_norm(states)
        x = torch.cat([self.input_layernorm(embedded), normal], dim=1)
        x = self.run_layer(x, normal if self._norms_residual else states, batch)
        return self.norm(x) if self._hands_on_normal else x

    def logits(self, hidden: Tensor) -> Tensor:
        own = self.lm_head(hidden if self._hands_on_normal else self.norm(hidden))
        if not hasattr(self, "d2t"):
            return own
        every = own.new_full([len(own), self._vocab_size], -torch.inf)
        return every.index_copy_(1, self._ids + self.d2t, own)


def _window(config: Any) -> int | None:
    kinds = getattr(config, "layer_types", None)
    slides = kinds[0] == "sliding_attention" if kinds else config.model_type == "mistral"
    return getattr(config, "sliding_window", None) if slides else None


def _tapped_layers(config: Any, depth: int) -> list[int]:
    """The layers whose inputs the head reads. `depth` stands for the last layer's output.

    Some trainers name a layer in `eagle_config` for its output. Their lists begin with 0 or 1.
    """
    key, nested = "eagle_aux_hidden_state_layer_ids", getattr(config, "eagle_config", None) or {}
    if not nested.get("use_aux_hidden_state", True):
        raise ModelLoadError("An EAGLE-3 head without use_aux_hidden_state is not supported.")
    given = getattr(config, key, None) or nested.get(key) or [2, depth // 2, depth - 3]
    if not isinstance(given, list) or {*map(type, given)} != {int}:
        raise ModelLoadError(f"{key} must be a list of layers' numbers, got {given!r}.")
    names_outputs = given[0] <= 1 and given is nested.get(key)
    if min(given) < 0 or max(given) + names_outputs > depth:
        raise ModelLoadError(f"The head reads the layers {given}, and the target has {depth}.")
    return [index + names_outputs for index in given]


def _copy_input(name: str, layer: nn.Module, arguments: Any) -> None:
    x, batch, *_ = arguments
    batch.outputs[name] = x.clone()


def _copy_output(name: str, layer: nn.Module, arguments: Any, output: Tensor) -> None:
    arguments[1].outputs[name] = output.clone()
