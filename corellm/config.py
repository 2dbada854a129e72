"""The engine's options."""

import argparse
import dataclasses
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, Literal, Self

from corellm import compat
from corellm._flags import FlexibleArgumentParser
from corellm._options import add_flags, check_fields, option
from corellm.plugins.discovery import PluginSet
from corellm.pooling_params import PoolingParams

__all__ = [
    "AsyncEngineArgs",
    "CompilationConfig",
    "EngineArgs",
    "FlexibleArgumentParser",
    "PoolerConfig",
]

DType = Literal["auto", "bfloat16", "float16", "half", "float32", "float"]
PoolingType = Literal["CLS", "LAST", "MEAN", "MAX"]


@dataclasses.dataclass(kw_only=True)
class PoolerConfig:
    """Replaces what a pooling model's files say. A request's PoolingParams replace this in turn."""

    pooling_type: PoolingType | None = None
    seq_pooling_type: PoolingType | None = None
    """vLLM's newer name for `pooling_type`."""
    tok_pooling_type: Literal["ALL"] | None = None
    normalize: bool | None = None
    use_activation: bool | None = None
    dimensions: int | None = option(None, "An embedding's length.", minimum=1)
    truncate_prompt_tokens: int | None = None
    enable_chunked_processing: bool = False
    """Cut a text that is too long into chunks, and join their results."""
    max_embed_len: int | None = option(None, "The most tokens that a text may have.", minimum=1)

    def __post_init__(self) -> None:
        check_fields(self)
        PoolingParams(truncate_prompt_tokens=self.truncate_prompt_tokens)
        if len({self.pooling_type, self.seq_pooling_type} - {None}) > 1:
            raise ValueError("seq_pooling_type is another name for pooling_type. Give only one.")
        self.pooling_type = self.pooling_type or self.seq_pooling_type
        if self.enable_chunked_processing and self.truncate_prompt_tokens == -1:
            raise ValueError(
                "truncate_prompt_tokens=-1 would leave enable_chunked_processing nothing to cut "
                "into chunks. Give one of them, or truncate to a number."
            )


@dataclasses.dataclass(init=False)
class EngineArgs:
    """Every option of `LLM` and `AsyncLLM`. Keywords not listed here go to the plugins."""

    model: str | None = option(None, "A model folder or a Hugging Face id.")
    tokenizer: str | None = option(None, "A folder or id to take the tokenizer from instead.")
    revision: str | None = option(None, "The model's branch, tag or commit on the hub.")
    tokenizer_revision: str | None = option(None, "The same, for the tokenizer.")
    hf_token: str | bool | None = option(None, "A hub token, in place of HF_TOKEN.")
    download_dir: str | None = option(None, "Where downloads go, in place of the hub's cache.")
    hf_overrides: dict[str, Any] | None = option(None, "Values that replace config.json's.")
    model_impl: Literal["auto", "corellm", "vllm", "transformers"] = option(
        "auto", "transformers always runs the fallback plugin's model; corellm and vllm never do."
    )
    load_format: Literal["auto", "safetensors", "bitsandbytes", "dummy"] = option(
        "auto", "dummy gives random weights, and needs no weight files."
    )
    skip_tokenizer_init: bool = option(False, "Load no tokenizer: token ids in, token ids out.")
    chat_template: str | None = option(None, "A Jinja chat template, or the path of one.")
    allow_control_tokens: bool = option(
        False, "Let text in a chat's messages spell control tokens, such as <|im_start|>."
    )
    generation_config: Literal["auto", "corellm", "vllm"] = option(
        "auto", "auto takes sampling defaults from generation_config.json; the others do not."
    )
    override_generation_config: dict[str, Any] | None = option(None, "Sampling defaults to use.")

    runner: Literal["auto", "generate", "pooling"] = option(
        "auto", "Whether the model generates, or embeds and classifies. auto asks its files."
    )
    convert: Literal["auto", "none", "embed", "classify", "reward"] = option(
        "auto", "What a pooling model is used for. auto asks its architecture."
    )
    task: Literal["auto", "generate", "embed", "embedding", "classify", "score", "reward"] = option(
        "auto", "vLLM's older name for runner and convert together."
    )
    pooler_config: dict[str, Any] | PoolerConfig | None = option(
        None, 'For example {"pooling_type": "MEAN", "normalize": true}.'
    )

    device: str = option("auto", "auto, cpu, cuda or cuda:N.")
    dtype: DType = option("auto", "The type of the weights, the activations and the KV cache.")
    seed: int | None = option(None, "Makes requests without a seed of their own repeatable.")
    deterministic: bool = option(
        False, "Give a request the same tokens whatever shares its batch, at some cost."
    )
    tensor_parallel_size: int = option(1, "Ranks to split each layer over.", minimum=1, flag="-tp")
    pipeline_parallel_size: int = option(
        1, "Stages that each hold some of the layers, on ranks of their own.", minimum=1, flag="-pp"
    )
    enable_expert_parallel: bool = option(
        False, "Give each rank whole experts, and not a part of every one.", flag="-ep"
    )
    data_parallel_size: int = option(
        1, "Copies of the model on this machine, each with its own ranks.", minimum=1, flag="-dp"
    )
    distributed_executor_backend: Literal["mp", "uni", "ray", "external_launcher"] = option(
        "mp", "What starts the ranks: this process, Ray, or else torchrun, mpirun or srun."
    )
    attention_backend: str = option(
        "auto", "auto is corellm's own kernels. Plugins add others, such as flash-attn."
    )
    worker_extension_cls: str | type | None = option(
        None, 'A class, or its "module.Class" path, whose methods collective_rpc can call.'
    )
    enable_prompt_embeds: bool = option(False, "Let CUDA graphs cover steps with prompt_embeds.")
    enforce_eager: bool = option(False, "Use no CUDA graphs.")
    capture_at_start: bool | None = option(
        None, "Capture every CUDA graph before the first request. The default in a server."
    )
    async_scheduling: bool | None = option(
        None, "Schedule a step while the one before it runs. On by default on a GPU."
    )

    max_model_len: int | None = option(
        None, "The most tokens of a request, prompt included. The model's by default.", minimum=2
    )
    max_num_seqs: int | None = option(
        None, "The most requests in a step. 512 on a GPU and 64 on a CPU by default.", minimum=1
    )
    max_num_batched_tokens: int | None = option(
        None, "The most tokens in a step. 8192 on a GPU and 2048 on a CPU by default.", minimum=1
    )
    scheduling_policy: Literal["fcfs", "priority"] = option(
        "fcfs", "fcfs runs requests as they arrive. priority runs the lowest `priority` first."
    )
    enable_sleep_mode: bool = option(
        False, "Let `sleep` give the weights' and caches' memory back."
    )
    logprobs_mode: Literal["raw_logprobs", "processed_logprobs"] = option(
        "raw_logprobs", "processed_logprobs are those that a token was drawn from."
    )
    max_logprobs: int = option(20, "The most alternatives that a request may ask for.", minimum=0)
    enable_chunked_prefill: bool = option(True, "Let a prompt span several steps.")
    enable_prefix_caching: bool = option(True, "Reuse the KV blocks of equal prefixes.")
    block_size: int = option(16, "Tokens in a KV block.", minimum=1)
    gpu_memory_utilization: float = option(0.9, "The share of the GPU that this engine may use.")
    kv_cache_memory_bytes: int | None = option(None, "The KV pool's size per rank.", minimum=1)
    num_gpu_blocks_override: int | None = option(
        None, "The KV pool's size in blocks, on any device.", minimum=1
    )

    served_model_name: list[str] | str | None = option(None, "The model's names in a server.")
    disable_log_stats: bool = option(False, "Keep a server from logging how busy it is.")
    enable_log_requests: bool = option(False, "Log each request's prompt and settings.")
    max_log_len: int | None = option(None, "The most characters of a prompt to log.", minimum=0)

    plugins: list[Any] | None = option(None, "Plugins to add, by name or import path.")
    disable_plugins: list[str] | None = option(None, "Installed plugins to leave out.")

    # vLLM's scripts often pass these, and any value of theirs holds as it stands.
    trust_remote_code: bool = option(False, "No effect: a model folder's code is never run.")
    disable_log_requests: bool = option(False, "No effect: see enable_log_requests.")
    disable_custom_all_reduce: bool = option(False, "No effect: there is no custom all-reduce.")
    swap_space: float = option(0, "No effect: preempted requests are recomputed.", minimum=0)

    plugin_options: dict[str, Any] = dataclasses.field(default_factory=dict)

    def __init__(self, model: Any = None, **options: Any) -> None:
        self.plugin_options = dict(options.pop("plugin_options", {}))
        for name, value in {"model": model, **options}.items():
            setattr(self, name, value)
        self._check()

    def __setattr__(self, name: str, value: Any) -> None:
        name = "pooler_config" if name == "override_pooler_config" else name
        if name not in self.__dataclass_fields__:
            self.plugin_options[name] = value
        elif value is None or (name == "max_model_len" and value in (-1, "auto")):  # not set
            vars(self).pop(name, None)
        elif hasattr(value, "__fspath__"):
            vars(self)[name] = str(value)
        elif name in ("dtype", "device"):  # torch's own objects are welcome
            vars(self)[name] = str(value).removeprefix("torch.")
        else:
            vars(self)[name] = value

    def __getattr__(self, name: str) -> Any:
        try:
            return vars(self)["plugin_options"][name]
        except KeyError:
            raise AttributeError(f"EngineArgs has no option {name!r}") from None

    @property
    def _num_ranks(self) -> int:
        """Those of one copy of the model."""
        return self.tensor_parallel_size * self.pipeline_parallel_size

    def _check(self) -> None:
        check_fields(self)
        if not 0 < self.gpu_memory_utilization <= 1:
            raise ValueError(
                "gpu_memory_utilization must be above 0 and at most 1, "
                f"got {self.gpu_memory_utilization}."
            )
        if self.data_parallel_size > 1 and self.distributed_executor_backend not in ("mp", "uni"):
            raise ValueError(
                "data_parallel_size runs its replicas on this machine, so it cannot go with "
                f"distributed_executor_backend={self.distributed_executor_backend!r}. For replicas "
                "on a cluster, start an engine for each, or use corellm.batch.ray."
            )

    @staticmethod
    def add_cli_args(
        parser: argparse.ArgumentParser, plugins: Sequence[Any] = ()
    ) -> argparse.ArgumentParser:
        """Add a flag for each option of the engine, of the installed plugins and of `plugins`."""
        add_flags(parser, "engine options", EngineArgs)
        loaded = PluginSet(plugins, reserved=EngineArgs.__dataclass_fields__)
        for name, options in loaded.option_types.items():
            add_flags(parser, f"options of the {name} plugin", options)
        compat.add_flags(parser, loaded.option_owners)
        return parser

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> Self:
        """Take the engine's and the plugins' options from `args`, and leave the rest."""
        given = vars(args)
        loaded = PluginSet(given.get("plugins") or (), reserved=cls.__dataclass_fields__)
        names = {*cls.__dataclass_fields__, *loaded.option_owners, *compat.ENGINE_OPTIONS}
        return cls(**{name: value for name, value in given.items() if name in names})


class AsyncEngineArgs(EngineArgs):
    """The same options, under the name that vLLM gives them for `AsyncLLM`."""


class CompilationConfig(SimpleNamespace):
    """Takes vLLM's settings for torch.compile and CUDA graphs. corellm chooses its own."""


def __getattr__(name: str) -> Any:
    return compat.resolve(__name__, name)
