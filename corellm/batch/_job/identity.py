"""What decides a job's results, and so must be the same for it to resume."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from corellm import compat
from corellm._checkpoint import Checkpoint, Hub, fingerprint
from corellm.batch._job.options import Job, changed, flag
from corellm.batch._job.source import Source
from corellm.text.chat import load_template

# An option that is not listed counts, so that a new one errs on the side of refusing.
_FREE_TO_CHANGE = frozenset(
    """
    device tensor_parallel_size pipeline_parallel_size data_parallel_size enable_expert_parallel
    distributed_executor_backend enforce_eager async_scheduling max_num_seqs max_num_batched_tokens
    enable_chunked_prefill enable_prefix_caching block_size gpu_memory_utilization
    kv_cache_memory_bytes num_gpu_blocks_override swap_space hf_token download_dir trust_remote_code
    disable_log_stats disable_custom_all_reduce max_loras max_cpu_loras max_lora_rank
    speculative_config cpu_offload_gb enable_log_requests disable_log_requests
    load_format enable_prompt_embeds worker_extension_cls scheduling_policy
    max_log_len allowed_local_media_path allowed_media_domains max_media_bytes max_image_pixels
    media_timeout enable_sleep_mode max_lora_vocab_rows otlp_traces_endpoint capture_at_start
    """.split()  # noqa: SIM905
).union(compat.TUNING_OPTIONS)
# What makes a row fail for its size. A lower number is tighter, except where a prompt is cut to it.
_LIMITS = ("max_tokens", "max_model_len", "max_logprobs", "max_embed_len", "truncate_prompt_tokens")
_BY_CONTENT = ("model", "revision", "tokenizer", "tokenizer_revision", "lora_modules")
_TOKENIZER_FILES = (
    *("tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "chat_template.*"),
    *("vocab.*", "merges.txt", "*.model"),
)
_MODEL_FILES = (
    *("config.json", "generation_config.json", "modules.json", "sentence_bert_config.json"),
    *("config_sentence_transformers.json", "[0-9]_*/config.json", "[0-9]_*/model.safetensors"),
)


def checkpoint_of(job: Job) -> Checkpoint:
    args = job.engine
    hub = Hub(args.hf_token, args.download_dir)
    return Checkpoint(args.model or "", hub, args.revision, args.hf_overrides)


def identify(
    job: Job, source: Source, texts: Mapping[str, Any], adapters: Mapping[str, str]
) -> dict[str, Any]:
    """`texts` holds the content of the options that name a file, and `adapters` their paths."""
    args, checkpoint = job.engine, checkpoint_of(job)
    hub = Hub(args.hf_token, args.download_dir)
    words = checkpoint.folder
    if args.tokenizer or args.tokenizer_revision:
        words = hub.folder(args.tokenizer or checkpoint.name, args.tokenizer_revision)
    files = [*_matching(checkpoint.folder, _MODEL_FILES), *_matching(words, _TOKENIZER_FILES)]
    weights = [] if args.load_format == "dummy" else checkpoint.weight_files()
    folders = {n: hub.folder(path, files=["adapter_*"]) for n, path in adapters.items()}
    return {
        "input": {"name": str(source.path), "digest": source.digest},
        "model": {"name": args.model, "digest": fingerprint([*files, *weights])},
        "adapters": {
            n: fingerprint(_matching(f, ["adapter_*"])) for n, f in sorted(folders.items())
        },
        "settings": _settings(job, source, texts),
    }


def differences(stored: Mapping[str, Any], now: Mapping[str, Any]) -> tuple[list[str], list[str]]:
    """What makes this another job, and apart from that, the limits that were loosened."""
    found, loosened = [], list[str]()
    for part in ("input", "model"):
        if stored[part]["digest"] != now[part]["digest"]:
            was = stored[part]["name"]
            found.append(f"the {part} " + ("changed" if was == now[part]["name"] else f"was {was}"))
    for name, digest in stored["adapters"].items():  # one that was missing may have arrived
        if now["adapters"].get(name) != digest:
            found.append(f"the adapter {name!r} changed")
    for name in sorted((stored["settings"].keys() | now["settings"].keys()) - _FREE_TO_CHANGE):
        old, new = stored["settings"].get(name), now["settings"].get(name)
        if old != new:
            was, is_now = ("not set" if value is None else f"{value!r:.80}" for value in (old, new))
            change = f"{flag(name)} was {was} and is now {is_now}"
            (loosened if _may_be_looser(name, old, new) else found).append(change)
    return found, loosened


def _may_be_looser(name: str, old: Any, new: Any) -> bool:
    """A limit that is not set, or is -1, depends on the model, and so may be the tighter one."""
    if name == "pooler_config":
        return _admits_longer_texts(old or {}, new or {})
    if name not in _LIMITS:
        return False
    is_unknown = old in (None, -1) or new in (None, -1)
    return is_unknown or name == "truncate_prompt_tokens" or new > old


def _admits_longer_texts(old: Mapping[str, Any], new: Mapping[str, Any]) -> bool:
    """Whether two pooler configs differ only in what becomes of a text that was too long."""
    for key in (key for key in {*old, *new} if old.get(key) != new.get(key)):
        if key == "enable_chunked_processing":
            is_looser = bool(new.get(key))
        else:
            is_looser = _may_be_looser(key, old.get(key), new.get(key))
        if not is_looser:
            return False
    return True


def _settings(job: Job, source: Source, texts: Mapping[str, Any]) -> dict[str, Any]:
    """Only what is not at its default, so that a release with more options finds the same."""
    engine = changed(job.engine)
    for name, value in engine.pop("plugin_options").items():
        owner = job.plugins.option_types.get(job.plugins.option_owners.get(name, ""))
        engine[name] = None if value == getattr(owner, name, None) else value
    settings = engine | changed(job.server) | changed(job.table) | job.sampling
    for options in job.plugin_options.values():
        settings |= changed(options)
    settings |= {"encoding": job.files.encoding, "quotes": job.files.quotes}
    settings |= {"template_file": None, **texts}
    settings["chat_template"] = load_template(job.engine.chat_template)
    if source.has_requests:  # its lines name the model
        settings["served_model_name"] = job.server.served_model_name or [job.engine.model]
    left_out = _FREE_TO_CHANGE.union(_BY_CONTENT)
    kept = {name: v for name, v in settings.items() if v is not None and name not in left_out}
    return json.loads(json.dumps(kept))


def _matching(folder: Path, patterns: Iterable[str]) -> list[Path]:
    return sorted({path for pattern in patterns for path in folder.glob(pattern) if path.is_file()})
