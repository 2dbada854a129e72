"""Loads the models that a proposer drafts with. They live whole on rank 0."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from corellm._checkpoint import Checkpoint, text_config
from corellm.core.execution.cache_pool import CachePool
from corellm.core.execution.loader import build_model, load_model
from corellm.core.execution.model_runner import ModelRunner
from corellm.core.ranks.rank import Rank
from corellm.core.readout.proposer import LoadedDraftModel
from corellm.core.settings import model_length
from corellm.layers import CausalLM, Group, ShardedLayer, Stage, projections
from corellm.layers.files import StoredFiles, stored_shapes
from corellm.plugins import ModelExtension
from corellm.plugins.drafting import Builder


class DraftLoader:
    def __init__(self, rank: Rank) -> None:
        self._rank, self.target = rank, rank.runner.model

    def load_model(
        self,
        model: str | None,
        revision: str | None = None,
        build: Builder | None = None,
        extension: ModelExtension | None = None,
    ) -> LoadedDraftModel:
        """Its KV uses the target's block ids."""
        rank, settings = self._rank, self._rank.settings
        checkpoint = None if model is None else Checkpoint(model, rank._services.hub, revision)
        files: Sequence[Path] | None = rank._services.weight_files or None
        config, weight_format = settings.config, rank.spec.weight_format
        if checkpoint is not None:
            config = checkpoint.config
            weight_format = rank._plugins.weight_format(checkpoint, is_draft=True)
            model_class: Any = None if build else self._registered_class(checkpoint)
            files = files and checkpoint.weight_files()
        context = replace(rank._context, group=Group(), stage=Stage(), _weight_format=weight_format)
        with rank._budget.fitting("The weights of both models"):
            if build is not None:
                draft = build(context, config, stored_shapes(files) if files else None)
            else:
                draft = build_model(model_class, config, context)
            load_model(draft, files, context, rank._budget)
        cache = CachePool(draft, context, settings.block_size)
        if cache.stateful:
            raise ValueError(f"{model} keeps a recurrent state, so it cannot draft.")
        cache.arrange(frees_windows=False)
        vocab_size = settings.vocab_size if build else text_config(config).vocab_size
        extensions = {type(extension).__name__: extension} if extension else {}
        parts = draft, vocab_size, cache, rank.slots, settings, extensions
        rank.runners.append(runner := ModelRunner(*parts, is_draft=True))
        return LoadedDraftModel(config, checkpoint and checkpoint.folder, runner)

    def _registered_class(self, checkpoint: Checkpoint) -> Any:
        model_class, wanted = self._rank._plugins.model_class(checkpoint), self._rank.settings
        if not issubclass(model_class, CausalLM):
            raise ValueError(f"{checkpoint.name} does not generate, so it cannot draft.")
        length = model_length(model_class, checkpoint.config)
        if length and length < wanted.max_model_len:
            raise ValueError(
                f"{checkpoint.name} supports {length} positions, and max_model_len is "
                f"{wanted.max_model_len}. Lower that."
            )
        return model_class

    def whole_weight(self, layer: ShardedLayer) -> Tensor:
        if layer.group.size == 1:
            return layer.weight.data if layer.storage is None else layer.storage.dequantize()
        if layer.storage is not None:
            raise ValueError("A drafter cannot share a quantized layer that is split over ranks.")
        sharing = [part for each, part in projections(self.target) if each.weight is layer.weight]
        whole = self._rank._context.parameter(*sharing[0].shape).data.zero_()
        if files := self._rank._services.weight_files:
            stored, names = StoredFiles(self.target, files), [f"{p.name}.weight" for p in sharing]
            whole.copy_(next(stored[k] for k in stored if self.target._own_name(k, names) in names))
        return whole
