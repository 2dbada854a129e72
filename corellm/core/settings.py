"""Turns the user's options and a checkpoint into the numbers that an engine runs on."""

import logging
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from corellm._checkpoint import Checkpoint, context_length, text_config, unscaled_length
from corellm.config import EngineArgs
from corellm.errors import ModelLoadError
from corellm.layers.linear import check_heads
from corellm.layers.stages import Stage
from corellm.plugins import EngineInfo

logger = logging.getLogger("corellm")

_DTYPES = {
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "half": torch.float16,
    "float32": torch.float32,
    "float": torch.float32,
}


@dataclass
class Pooling:
    """How an engine that does not generate turns a text's hidden states into its result."""

    method: str
    """One of sentence-transformers' pooling modes."""
    classifies: bool
    bidirectional: bool
    trained_length: int | None = None


@dataclass(frozen=True)
class Settings(EngineInfo):
    """All that plugins see as EngineInfo, and what only the core needs."""

    chunked_prefill: bool = True
    prefix_caching: bool = True
    overlap: bool = False
    graphs: bool = False
    capture_at_start: bool = True
    """If False, most sizes of step are compiled and captured only when they first come."""
    max_drafts: int = 0
    gpu_memory_utilization: float = 0.9
    kv_cache_memory_bytes: int | None = None
    num_blocks_override: int | None = None
    max_model_len_was_given: bool = False
    pooling: Pooling | None = None
    deterministic: bool = False
    attention_backend: tuple[str, type] | None = None
    """A plugin's name and its class."""
    prompt_embeds_in_graphs: bool = False
    expert_parallel: bool = False
    can_sleep: bool = False
    processed_logprobs: bool = False
    shares_gpu: bool = False

    @property
    def stage(self) -> Stage:
        """Rank 0 is in the last stage, since it samples."""
        count = self.pipeline_parallel_size
        return Stage(count - 1 - self.rank // self.tensor_parallel_size, count)

    @property
    def max_sampled_rows(self) -> int:
        """The most rows that a step's logits can have."""
        rows = max(self.max_num_seqs * (1 + self.max_drafts), 8)  # one request can always draft
        return min(self.max_num_batched_tokens, rows)


def resolve(
    args: EngineArgs,
    checkpoint: Checkpoint,
    model_class: Any,
    eos_token_ids: set[int],
    pooling: Pooling | None,
    find_device: Callable[[str], torch.device],
    attention_backend: tuple[str, type] | None,
) -> Settings:
    config = checkpoint.config
    decoder = text_config(config)
    if not isinstance(getattr(decoder, "vocab_size", None), int):
        raise ModelLoadError(f"The config.json of {checkpoint.name} gives no vocab_size.")
    if heads := getattr(decoder, "num_attention_heads", None):
        kv_heads = vars(decoder).get("num_key_value_heads") or heads  # Layers check their own too.
        check_heads(heads, kv_heads, args.tensor_parallel_size)
    if (stages := args.pipeline_parallel_size) > max(1, getattr(decoder, "num_hidden_layers", 1)):
        raise ValueError(f"pipeline_parallel_size={stages} is more than the model has layers.")
    device = find_device(args.device)
    on_gpu = device.type == "cuda"
    shares_gpu = on_gpu and args._num_ranks > 1 and ranks_share_a_gpu()
    length = _max_model_len(args.max_model_len, model_length(model_class, config))
    length = _settle_rotary(length, args.max_model_len is not None, unscaled_length(config))
    if pooling and pooling.trained_length and not args.max_model_len:
        length = min(length, int(pooling.trained_length))
    keeps_kv = not (pooling and pooling.bidirectional)
    if attention_backend and not keeps_kv:
        raise ValueError("attention_backend is for decoders, and this model is an encoder.")
    chunked = args.enable_chunked_prefill and keeps_kv
    budget = args.max_num_batched_tokens or max(8192 if on_gpu else 2048, args.max_num_seqs or 0)
    if not chunked:
        if args.max_num_batched_tokens and budget < length:
            raise ValueError(
                f"Without chunked prefill, which an encoder never has, max_num_batched_tokens "
                f"({budget}) must be at least max_model_len ({length})."
            )
        budget = max(budget, length)
    return Settings(
        model=checkpoint.name,
        config=config,
        device=device,
        dtype=_shared_dtype(args, config, device, keeps_kv),
        vocab_size=decoder.vocab_size,
        eos_token_ids=frozenset(t for t in eos_token_ids if 0 <= t < decoder.vocab_size),
        max_model_len=length,
        max_num_seqs=min(args.max_num_seqs or (512 if on_gpu else 64), budget),
        max_num_batched_tokens=budget,
        tensor_parallel_size=args.tensor_parallel_size,
        pipeline_parallel_size=stages,
        shares_gpu=shares_gpu,
        expert_parallel=args.enable_expert_parallel,
        can_sleep=args.enable_sleep_mode,
        processed_logprobs=args.logprobs_mode == "processed_logprobs",
        block_size=args.block_size,
        chunked_prefill=chunked,
        prefix_caching=args.enable_prefix_caching and keeps_kv,
        overlap=stages == 1
        and (on_gpu if args.async_scheduling is None else args.async_scheduling),
        graphs=on_gpu and keeps_kv and not (args.enforce_eager or shares_gpu),
        capture_at_start=args.capture_at_start is not False or args._num_ranks > 1,
        gpu_memory_utilization=args.gpu_memory_utilization,
        kv_cache_memory_bytes=args.kv_cache_memory_bytes,
        num_blocks_override=args.num_gpu_blocks_override,
        max_model_len_was_given=args.max_model_len is not None,
        pooling=pooling,
        deterministic=args.deterministic,
        attention_backend=attention_backend,
        prompt_embeds_in_graphs=args.enable_prompt_embeds,
    )


def ranks_share_a_gpu() -> bool:
    """For trying several ranks on one GPU. They then talk through gloo, which no graph can hold."""
    return os.environ.get("CORELLM_RANKS_SHARE_GPU") == "1"


def choose_device(name: str, ranks: int, asked_by: str = "") -> torch.device:
    """The first of this machine's devices for `ranks`, by the `device` option."""
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", name):
        raise ValueError(f"device must be 'auto', 'cpu', 'cuda' or 'cuda:N', got {name!r}.")
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    present, ranks = torch.cuda.device_count(), 1 if ranks_share_a_gpu() else ranks
    current = torch.cuda.current_device() if present and ranks == 1 else 0
    first = int(name.partition(":")[2] or current)
    if first + ranks > present:
        raise ValueError(
            f"{asked_by or f'A model on {ranks} ranks'} from cuda:{first} needs "
            f"{first + ranks} GPUs, and torch sees {present}. Use fewer ranks, or device='cpu'."
        )
    return torch.device("cuda", first)


def _shared_dtype(args: EngineArgs, config: Any, device: torch.device, is_decoder: bool) -> Any:
    """The model and its KV cache have one type, so `kv_cache_dtype` may settle `dtype="auto"`."""
    cache = _DTYPES.get(name := str(args.plugin_options.get("kv_cache_dtype")))
    settles = cache and getattr(config, "dtype", None) in (cache, torch.float32, None)
    asked = name if settles and args.dtype == "auto" else args.dtype
    if (dtype := _choose_dtype(asked, config, device, is_decoder)) != cache and cache:
        raise ValueError(
            f"kv_cache_dtype={name!r} differs from the model's {dtype}, and both must have one "
            f"type. Leave it out, or set dtype={name!r} too."
        )
    return dtype


def _choose_dtype(name: str, config: Any, device: torch.device, is_decoder: bool) -> torch.dtype:
    asked, stored = _DTYPES.get(name), getattr(config, "dtype", None)
    if device.type == "cpu":  # without instructions for it, bfloat16 is slower than float32
        native = getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)()
        return asked or (torch.bfloat16 if native and stored == torch.bfloat16 else torch.float32)
    major, minor = torch.cuda.get_device_capability(device)
    if major < 8:
        old = f"{device} has compute capability {major}.{minor}, which is older than Ampere's 8.0"
        if asked == torch.bfloat16:
            raise ValueError(f"{old}, and it has no bfloat16. Use float32 or float16.")
        logger.warning("%s. Triton does not support it, so kernels may fail to compile.", old)
        # A model that was trained in a wider range may overflow float16.
        return asked or (torch.float16 if stored == torch.float16 else torch.float32)
    prefers_half = stored == torch.float16 or not (is_decoder or stored == torch.bfloat16)
    return asked or (torch.float16 if prefers_half else torch.bfloat16)


def model_length(model_class: Any, config: Any) -> int | None:
    """The longest sequence that both the config and the model's class allow."""
    own = model_class.max_positions(config) if hasattr(model_class, "max_positions") else None
    return min(filter(None, [own, context_length(config)]), default=None)


def _max_model_len(given: int | None, allowed: int | None) -> int:
    if given and allowed and given > allowed:
        raise ValueError(
            f"max_model_len={given} is more than the {allowed} positions that the model supports. "
            "Lower it, or give the model rotary scaling through hf_overrides."
        )
    if length := given or allowed:
        return length
    raise ValueError("config.json gives no max_position_embeddings. Set max_model_len.")


def _settle_rotary(length: int, was_given: bool, unscaled: int | None) -> int:
    """A longer context changes every request's results, so only the user may choose one."""
    if unscaled is None or length <= unscaled:
        return length
    logger.warning(
        "This model changes its rotary frequencies past %d tokens. %s",
        unscaled,
        "Every request gets those for max_model_len, however short it is."
        if was_given
        else f"Requests are held to that length. Set max_model_len for up to {length}.",
    )
    return length if was_given else unscaled
