"""All that an engine and its front end both need to know of a model, short of its weights."""

from collections.abc import Callable

import torch

from corellm import compat
from corellm._checkpoint import Checkpoint, Hub, load_tokenizer
from corellm.cluster.external import dismissing_followers
from corellm.config import EngineArgs
from corellm.core import settings
from corellm.core.ranks.rank import RankSpec
from corellm.core.ranks.rpc import find_extension
from corellm.core.startup import Phases
from corellm.frontend.defaults import sampling_defaults
from corellm.frontend.pooling.pipeline import find_pipeline
from corellm.plugins.discovery import PluginSet
from corellm.text.chat import check_template, load_template
from corellm.text.tokenizer import Tokenizer

_TRY_TRANSFORMERS = "With model_impl='transformers', transformers' own code may run this model."


class ModelSetup:
    def __init__(self, args: EngineArgs, for_front_end: bool = True) -> None:
        args._check()
        if not args.model:
            raise ValueError("model is required: a folder or a Hugging Face id.")
        self.args, self.phase = args, Phases()
        with self.phase("plugins"):
            asked, disabled = args.plugins or (), args.disable_plugins or ()
            self.plugins = PluginSet(asked, disabled, reserved=EngineArgs.__dataclass_fields__)
            self.plugins.configure(args.plugin_options)
        with self.phase("download"):
            self.hub = Hub(args.hf_token, args.download_dir)
            overrides = (args.hf_overrides or {}) | compat.config_overrides(args.plugin_options)
            self.checkpoint = Checkpoint(args.model, self.hub, args.revision, overrides)
        with self.phase("config and tokenizer"):
            self.model_class = self.plugins.model_class(self.checkpoint, args.model_impl)
            self.weight_format = self.plugins.weight_format(self.checkpoint)
            if args.load_format == "bitsandbytes" and self.weight_format is None:
                raise ValueError("load_format='bitsandbytes' needs quantization='bitsandbytes'.")
            self.pipeline = find_pipeline(
                args, self.checkpoint, self.model_class, self.plugins.models
            )
            self.chat_template = load_template(args.chat_template)
            stored = {} if self.pipeline else self.checkpoint.generation_config
            self.defaults = sampling_defaults(args, stored, self.plugins.option_owners)
            self.tokenizer = self._load_tokenizer()
            hf = self.tokenizer and self.tokenizer.hf
            self.media = self.plugins.media_processor(self.checkpoint, hf)
            if self.chat_template and self.tokenizer:
                check_template(self.chat_template, self.tokenizer)
        self.observers = self.plugins.observers(self.checkpoint.name) if for_front_end else {}

    def rank_spec(self, find_device: Callable[[str], torch.device]) -> RankSpec:
        """Resolve every default. `find_device` turns the `device` option into rank 0's device."""
        args, ends = self.args, self.checkpoint.eos_token_ids()
        if self.tokenizer is not None and self.tokenizer.hf.eos_token_id is not None:
            ends.add(self.tokenizer.hf.eos_token_id)
        pooling = self.pipeline.pooling if self.pipeline else None
        backend = self.plugins.attention_backend(args.attention_backend)
        resolved = settings.resolve(
            args, self.checkpoint, self.model_class, ends, pooling, find_device, backend
        )
        is_native = self.plugins.native_architecture(self.checkpoint, args.model_impl)
        has_fallback = self.plugins.implementing("corellm_fallback_model")
        advice = _TRY_TRANSFORMERS if is_native and has_fallback else ""
        extension = find_extension(args.worker_extension_cls)
        has_weights, stored_as = args.load_format != "dummy", self.weight_format
        measures = self.media and resolved.device.type == "cuda"
        largest = self.media.largest(resolved.max_model_len) if measures else []
        return RankSpec(
            resolved, self.model_class, has_weights, advice, extension, stored_as, largest
        )

    def _load_tokenizer(self) -> Tokenizer | None:
        args, checkpoint = self.args, self.checkpoint
        if args.skip_tokenizer_init:
            return None
        if not args.tokenizer and not args.tokenizer_revision:
            hf = load_tokenizer(checkpoint.folder, checkpoint.config)
        else:
            name = args.tokenizer or checkpoint.name
            hf = load_tokenizer(self.hub.folder(name, args.tokenizer_revision))
        return Tokenizer(hf, args.allow_control_tokens)


def load_setup(args: EngineArgs) -> ModelSetup:
    """If this fails on rank 0 of a launcher, the other ranks are told, so that they do not wait."""
    with dismissing_followers(args):
        return ModelSetup(args)
