"""What vLLM's scripts expect: its import paths, and its options for features that we lack."""

import argparse
import importlib
import logging
import sys
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from corellm._flags import json_or_text
from corellm._interpreter import rare_collections

logger = logging.getLogger("corellm")


def _from(module: str, *names: str) -> dict[str, str]:
    return {name: f"{module}:{name}" for name in names}


_ARGS = _from("corellm.config", "EngineArgs", "AsyncEngineArgs")
_ASYNC = dict.fromkeys(["AsyncLLM", "AsyncLLMEngine"], "corellm.async_llm:AsyncLLM")
_LLM = _from("corellm.llm", "LLM")
_PARSER = _from("corellm.config", "FlexibleArgumentParser")
_PROMPTS = _from("corellm.inputs", "TextPrompt", "TokensPrompt", "EmbedsPrompt", "PromptType")
_GUIDED = _from("corellm_guided", "GuidedDecodingParams", "StructuredOutputsParams")
_LORA = _from("corellm_lora", "LoRARequest")
_V1 = "corellm_logits_processors.interface"
_PROCESSORS = _from(_V1, "LogitsProcessor", "AdapterLogitsProcessor", "RequestLogitsProcessor")
_PROCESSORS |= _from(_V1, "BatchUpdate", "MoveDirectionality", "process_dict_updates")
_POOLED = "Classification", "Embedding", "Pooling", "Scoring"

# import path -> name -> where it lives
ALIASES: dict[str, dict[str, str]] = {
    "corellm": {
        **_ARGS,
        **_ASYNC,
        **_GUIDED,
        **_LLM,
        **_LORA,
        **_PROMPTS,
        **_from("corellm.outputs", "RequestOutput", "CompletionOutput"),
        **_from("corellm.outputs", *(f"{kind}Output" for kind in _POOLED)),
        **_from("corellm.outputs", *(f"{kind}RequestOutput" for kind in _POOLED)),
        **_from("corellm.pooling_params", "PoolingParams"),
        **_from("corellm.sampling_params", "SamplingParams"),
    },
    "corellm.config": _from(_V1, "VllmConfig"),
    "corellm.engine.arg_utils": _ARGS,
    "corellm.engine.async_llm_engine": _ASYNC,
    "corellm.entrypoints.llm": _LLM,
    "corellm.logger": {"init_logger": "logging:getLogger"},
    "corellm.logging_utils": {"NewLineFormatter": "logging:Formatter"},
    "corellm.logits_process": {"LogitsProcessor": f"{_V1}:RequestLogitsProcessor"},
    "corellm.logprobs": _from("corellm.outputs", "Logprob", "SampleLogprobs", "PromptLogprobs"),
    "corellm.lora.request": _LORA,
    "corellm.sampling_params": _GUIDED,
    "corellm.utils": _PARSER | _from("corellm.inputs", "random_uuid"),
    "corellm.utils.argparse_utils": _PARSER,
    "corellm.v1.engine.async_llm": _ASYNC,
    "corellm.v1.engine.exceptions": _from("corellm.errors", "EngineDeadError"),
    "corellm.v1.metrics.reader": _from(
        "corellm.metrics", "Metric", "Counter", "Gauge", "Vector", "Histogram"
    ),
    "corellm.v1.sample.logits_processor": _PROCESSORS,
    "corellm.v1.sample.logits_processor.builtin": _PROCESSORS,
    "corellm.v1.sample.logits_processor.interface": _PROCESSORS,
}

# name -> (the feature, the values that ask nothing of it). A plugin that claims a name wins.
Neutral = dict[str, tuple[str, tuple[Any, ...]]]
_REMOTE = "replicas on other machines"
NEUTRAL_ENGINE_OPTIONS: Neutral = {
    "quantization": ("quantization", ()),
    "kv_cache_dtype": ("a quantized (FP8) KV cache", ("auto", "bfloat16", "float16", "float32")),
    "mamba_cache_dtype": ("another type for the inputs that a convolution keeps", ("auto",)),
    "limit_mm_per_prompt": ("image, audio or video input", ({},)),
    "mm_processor_kwargs": ("image, audio or video input", ({},)),
    "cpu_offload_gb": ("offloading weights to the CPU", (0,)),
    "tokenizer_mode": ("a tokenizer other than transformers'", ("auto", "hf")),
    "return_sampling_mask": ("the mask of each sample", (False,)),
    "disable_sliding_window": ("attention without the model's window", (False,)),
    "calculate_kv_scales": ("measuring the KV cache's scales", (False,)),
    "config_format": ("a config other than transformers'", ("auto", "hf")),
    "allowed_local_media_path": ("image, audio or video input", ("",)),
    "kv_transfer_config": ("sending the KV cache to other engines", ()),
    "kv_events_config": ("publishing the KV cache's events", ()),
    "weight_transfer_config": ("sending weights to a server", ()),
    "headless": (_REMOTE, (False,)),
    **{f"data_parallel_{name}": (_REMOTE, ()) for name in ("address", "rpc_port", "size_local")},
    "data_parallel_start_rank": (_REMOTE, (0,)),
    "lora_dtype": ("adapters in another type than the model's", ("auto",)),
    "otlp_traces_endpoint": ("OpenTelemetry traces", ()),
    "worker_cls": ("a worker class of your own", ("auto",)),
    "scheduler_cls": ("a scheduler of your own", ()),
    "additional_config": ("another platform's settings", ({},)),
    "model_loader_extra_config": ("another loader's settings", ({},)),
    "logits_processors": ("vLLM's logits processors", ([],)),
    "enable_lora": ("LoRA", (False,)),
    "speculative_config": ("speculative decoding", ()),
}
# These choose how vLLM does its work, and not what the result is.
_TUNING_VALUES = """
    compilation_config optimization_level performance_mode kernel_config linear_backend moe_backend
    all2all_backend gdn_prefill_backend max_cudagraph_capture_size max_seq_len_to_capture
    max_num_partial_prefills max_long_partial_prefills long_prefill_token_threshold
    num_scheduler_steps stream_interval prefix_caching_hash_algo max_parallel_loading_workers
    safetensors_load_strategy mm_processor_cache_gb api_server_count mamba_cache_mode
    mamba_block_size
    """.split()  # noqa: SIM905
_TUNING_LISTS = ["cudagraph_capture_sizes", "cuda_graph_sizes"]
_TUNING_SWITCHES = """
    disable_cascade_attn disable_hybrid_kv_cache_manager disable_async_output_proc enable_dbo
    disable_frontend_multiprocessing enable_flashinfer_autotune use_tqdm_on_load skip_mm_profiling
    enable_extensible_kv_cache fully_sharded_loras
    """.split()  # noqa: SIM905
TUNING_OPTIONS = (*_TUNING_VALUES, *_TUNING_LISTS, *_TUNING_SWITCHES)
# Unless it is "auto", each sets this key of the model's config.
CONFIG_OPTIONS = {"mamba_ssm_cache_dtype": "mamba_ssm_dtype"}
ENGINE_OPTIONS = (*NEUTRAL_ENGINE_OPTIONS, *TUNING_OPTIONS, *CONFIG_OPTIONS)
# Some scripts pass their sampling flags to `LLM` too. Each sets this key of the generation config.
SAMPLING_OPTIONS = {name: name for name in ("temperature", "top_p", "top_k")}
SAMPLING_OPTIONS["max_tokens"] = "max_new_tokens"
_SHORT_FLAGS = {"compilation_config": ["-cc"], "optimization_level": ["-O"]}

NEUTRAL_REQUEST_FIELDS: Neutral = {
    "use_beam_search": ("beam search", (False,)),
    "length_penalty": ("beam search", (1,)),
    "tokenization_kwargs": ("passing options to the tokenizer", ({},)),
    "guided_decoding": ("guided decoding", ()),
    "structured_outputs": ("guided decoding", ()),
    "lora_request": ("LoRA", ()),
}


def require_neutral(table: Neutral, name: str, value: Any) -> None:
    """Refuse a value that asks for a feature which no loaded plugin provides."""
    feature, neutral = table[name]
    if name == "limit_mm_per_prompt" and isinstance(value, dict) and not any(value.values()):
        return
    if value is not None and value not in neutral:
        allowed = "".join(f" or set it to {choice!r}" for choice in neutral[:1])
        raise ValueError(
            f"{name}={value!r} asks for {feature}, which is not supported. Leave it out{allowed}."
        )


def config_overrides(given: Mapping[str, Any]) -> dict[str, Any]:
    """The `hf_overrides` that some of vLLM's options stand for."""
    values = {key: given.get(name) for name, key in CONFIG_OPTIONS.items()}
    return {key: value for key, value in values.items() if value not in (None, "auto")}


def warn_of_tuning(given: Mapping[str, Any], claimed: Collection[str]) -> None:
    """Name in one warning the options that are accepted and have no effect."""
    if names := [n for n in TUNING_OPTIONS if given.get(n) is not None and n not in claimed]:
        logger.warning("These only tune vLLM's internals, and are ignored: %s.", ", ".join(names))


def add_flags(parser: argparse.ArgumentParser, claimed: Collection[str]) -> None:
    """Add a hidden flag for each of vLLM's options that no plugin has claimed."""
    for name in (name for name in ENGINE_OPTIONS if name not in claimed):
        neutral = NEUTRAL_ENGINE_OPTIONS.get(name, ("", ()))[1]
        how: dict[str, Any] = {
            "type": json_or_text,
            "nargs": "+" if name in _TUNING_LISTS else None,
        }
        if name in _TUNING_SWITCHES or any(isinstance(value, bool) for value in neutral):
            how = {"action": argparse.BooleanOptionalAction}
        flags = "--" + name.replace("_", "-"), *_SHORT_FLAGS.get(name, ())
        parser.add_argument(*flags, help=argparse.SUPPRESS, **how)


def resolve(module: str, name: str) -> Any:
    """Import `name` as `module` promises it."""
    target = ALIASES.get(module, {}).get(name)
    if target is None:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    home, _, attribute = target.partition(":")
    with rare_collections():  # They would take a fifth of the time that torch takes to load.
        return getattr(importlib.import_module(home), attribute)


class _AliasImporter:
    """Makes the paths in ALIASES importable. It runs last, so a real module always wins."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name.startswith("corellm.") and any(f"{a}.".startswith(f"{name}.") for a in ALIASES):
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = partial(resolve, module.__name__)


def install() -> None:
    sys.meta_path.append(_AliasImporter())
