"""Finds a model's files, on disk or on the hub, and reads its settings. It runs none of them."""

import hashlib
import importlib.util
import json
import logging
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import huggingface_hub

from corellm import _modelscope, _overrides
from corellm._config_numbers import check_numbers
from corellm._download_bars import TerminalOnlyBar, has_terminal
from corellm.errors import ModelLoadError

logger = logging.getLogger("corellm")

_COMMIT = re.compile("[0-9a-f]{40}")
_SETTINGS_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
_SAFETENSORS, _PICKLED = "model.safetensors", "pytorch_model.bin"
_SAMPLE_BYTES, _SAMPLES_BETWEEN_RANKS = 4096, 16


@dataclass(frozen=True)
class Hub:
    """How to reach the hub: Hugging Face, or ModelScope if the environment asks for that."""

    token: str | bool | None = None
    cache_dir: str | None = None
    is_modelscope: bool = field(default_factory=_modelscope.is_chosen)

    def root(self) -> Path:
        """The folder under which downloads are kept."""
        if self.cache_dir is not None:
            return Path(self.cache_dir).expanduser()
        if self.is_modelscope:
            return _modelscope.default_cache()
        return Path(huggingface_hub.constants.HF_HUB_CACHE)

    def folder(
        self, name: str, revision: str | None = None, files: list[str] = _SETTINGS_FILES
    ) -> Path:
        """Return `name` if it is a folder, or else download `files` of the repository so named."""
        path = Path(name).expanduser()
        if name and path.is_dir():
            return path.absolute()
        if path.exists() or name.startswith(("/", ".", "~")):
            problem = "is not a folder" if path.exists() else "does not exist"
            site = "ModelScope" if self.is_modelscope else "Hugging Face"
            raise ModelLoadError(f"{name!r} {problem}. Give a folder or a {site} id.")
        if self.is_modelscope:
            return _modelscope.download(name, revision, self.cache_dir, files)
        try:
            download = huggingface_hub.snapshot_download(
                name,
                revision=revision,
                token=self.token,
                cache_dir=self.cache_dir,
                allow_patterns=files,
                tqdm_class=None if has_terminal() else TerminalOnlyBar,
            )
        except Exception as error:
            # Offline, the cache may lack files that match our patterns and that we never read.
            if cached := getattr(error, "snapshot_path", None):
                logger.warning("Using the files of %s that are cached. %s", name, error)
                return Path(cached)
            at = f" at revision {revision!r}" if revision else ""
            raise ModelLoadError(
                f"{name!r} is not a folder, and Hugging Face did not provide it{at}. Check the "
                f"name, and set HF_TOKEN if the repository is gated or private. Cause: {error}"
            ) from error
        return Path(str(download))


def read_json(path: Path, kind: type = dict) -> Any:
    try:
        content = json.loads(path.read_bytes())  # from bytes, so a BOM or UTF-16 is understood
    except (OSError, ValueError, RecursionError) as error:
        raise ModelLoadError(f"Cannot read {path}: {error}") from error
    if not isinstance(content, kind):
        raise ModelLoadError(f"{path} must hold a JSON {'object' if kind is dict else 'array'}.")
    return content


class Weights:
    """A checkpoint's files, in a form that lets another machine find its copy of them."""

    def __init__(self, name: str, files: list[Path]) -> None:
        self.files = files
        self._repository = None if Path(name).expanduser().is_dir() else name
        self._marks = [fingerprint([file], _SAMPLES_BETWEEN_RANKS) for file in files]

    def find_here(self, hub: Hub, rank: int) -> list[Path]:
        files = self.files
        if self._repository:
            # A cache names a folder after its revision, except ModelScope's older layout.
            commit = next((p for p in files[0].parents if p.parent.name == "snapshots"), None)
            names = [str(file.relative_to(commit or file.parent)) for file in files]
            folder = hub.folder(self._repository, commit.name if commit else None, names)
            files = [folder / name for name in names]
        for file, mark in zip(files, self._marks, strict=True):
            if not file.is_file() or fingerprint([file], _SAMPLES_BETWEEN_RANKS) != mark:
                problem = "differs from rank 0's" if file.is_file() else "does not exist"
                raise ModelLoadError(
                    f"On the machine of rank {rank}, {file} {problem}. Put the model in a folder "
                    "that every machine has at the same path, or give its Hugging Face id."
                )
        return files


def fingerprint(paths: Iterable[Path], samples: int = 4096) -> str:
    """A digest of files' names and content. A large one is known by its size and by `samples`.

    Batch jobs store it, so with the default it must never change.
    """
    digest = hashlib.sha256()
    for path in paths:
        size = path.stat().st_size
        digest.update(os.fsencode(f"{path.name}\0{size}\0"))
        with path.open("rb") as file:
            if size <= 4 * samples * _SAMPLE_BYTES:
                digest.update(hashlib.file_digest(file, "sha256").digest())
                continue
            for sample in range(samples):
                offset = sample * (size - _SAMPLE_BYTES) // (samples - 1)
                digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, offset))
    return digest.hexdigest()


class Checkpoint:
    """A model's settings, and the way to its weights."""

    def __init__(
        self,
        name: str,
        hub: Hub,
        revision: str | None = None,
        overrides: Mapping[str, Any] | None = None,
    ) -> None:
        self.name, self._hub, self.folder = name, hub, hub.folder(name, revision)
        is_commit = not Path(name).expanduser().is_dir() and _COMMIT.fullmatch(self.folder.name)
        self.revision = self.folder.name if is_commit else revision
        """The commit if it is known, so that all later files come from the same one."""
        stored = read_json(file := self.folder / "config.json")
        self._stored, self._overrides = stored, overrides or {}
        self._settings = _overrides.apply(stored, self._overrides)
        check_numbers(self._settings, file)
        names = self._settings.get("architectures")
        if not names or not isinstance(names, list) or {*map(type, names)} != {str}:
            raise ModelLoadError(f'{file} lists no "architectures".')
        if not isinstance(self._settings.get("model_type", ""), str):
            raise ModelLoadError(f'"model_type" in {file} must be a string.')
        self.architectures: list[str] = names
        self.generation_config = self.optional("generation_config.json")

    @cached_property
    def config(self) -> Any:
        """transformers' config object, which knows each family's defaults."""
        import transformers

        settings = json.loads(json.dumps(self._settings), object_hook=_float)
        if (kind := settings.get("model_type")) in transformers.CONFIG_MAPPING:
            known = transformers.CONFIG_MAPPING[kind]
        elif known := _config_class(self.architectures[0]):
            settings["model_type"] = known.model_type  # Kimi-K2 renames DeepSeek-V3, for example.
        config: Any = known or transformers.PreTrainedConfig
        try:
            config = config.from_dict(settings)
        except Exception as error:
            raise ModelLoadError(f"{self.folder / 'config.json'} is not valid: {error}") from error
        finally:  # A misspelt override explains more than the error that it leads to.
            _overrides.check(self._stored, self._overrides, config, bool(known))
        base = (getattr(config, "rope_parameters", None) or {}).get("rope_theta")
        if base and "rope_theta" not in json.dumps(self._settings):
            logger.warning("%s gives no rope_theta. Using %s's default, %s.", self.name, kind, base)
        return config

    def optional(self, name: str) -> dict[str, Any]:
        """A JSON file of the model's folder, which is empty if it is not there."""
        return read_json(self.folder / name) if (self.folder / name).exists() else {}

    def download(self, names: list[str]) -> Path:
        """Return the folder that holds more of the model's files."""
        return self._hub.folder(self.name, self.revision, names)

    def eos_token_ids(self) -> set[int]:
        found: set[int] = set()
        for settings in (
            (self._settings.get("text_config") or {}) | self._settings,
            self.generation_config,
        ):
            ids = settings.get("eos_token_id")
            ids = [] if ids is None else ids if isinstance(ids, list) else [ids]
            if not all(isinstance(token, int) for token in ids):
                raise ModelLoadError(f"{self.name}: eos_token_id must hold integers, got {ids}.")
            found.update(ids)
        return found

    def weight_files(self) -> list[Path]:
        """Return the safetensors files, or else the .bin files, after any download."""
        names = self._weight_names(_SAFETENSORS)
        folder = self.download(names)
        if names == [_SAFETENSORS] and not (folder / _SAFETENSORS).exists():
            if shards := sorted(path.name for path in folder.glob("model*.safetensors")):
                return [folder / name for name in shards]
            folder = self.download(pickled := self._weight_names(_PICKLED))
            names = names if pickled == [_PICKLED] and not (folder / _PICKLED).exists() else pickled
        if missing := [name for name in names if not (folder / name).is_file()]:
            raise ModelLoadError(
                f"{self.name} lacks {', '.join(missing)}. Download the model again, or, if its "
                "weights are in another format, save them as safetensors."
            )
        return [folder / name for name in names]

    def _weight_names(self, single: str) -> list[str]:
        """The shards that an index lists, or else the name of the single file."""
        index = self.folder / f"{single}.index.json"
        if not index.exists() or (self.folder / single).exists():
            return [single]
        weight_map = read_json(index).get("weight_map")
        if not isinstance(weight_map, dict) or {*map(type, weight_map.values())} - {str}:
            raise ModelLoadError(f'{index} has no "weight_map".')
        return sorted(set(weight_map.values()))


def _config_class(architecture: str) -> Any:
    import transformers

    return getattr(getattr(transformers, architecture, None), "config_class", None)


def _float(value: dict[str, Any]) -> Any:
    """transformers writes an infinity as {"__float__": "Infinity"}."""
    return float(value["__float__"]) if value.keys() == {"__float__"} else value


def text_config(config: Any) -> Any:
    """The decoder's settings, which a multimodal model keeps one level down."""
    inner = getattr(config, "text_config", None)
    return inner if hasattr(inner, "vocab_size") else config


def context_length(config: Any) -> int | None:
    """The longest sequence that the model's settings allow for."""
    config = text_config(config)
    length = getattr(config, "max_position_embeddings", None)
    rope = getattr(config, "rope_parameters", None) or {}
    if length and rope.get("rope_type") in ("linear", "yarn", "dynamic") and rope.get("factor"):
        trained = rope.get("original_max_position_embeddings") or length
        return max(length, int(trained * rope["factor"]))
    return length


def unscaled_length(config: Any) -> int | None:
    """The longest sequence before the rotary frequencies change, if they follow its length."""
    config = text_config(config)
    rope = getattr(config, "rope_parameters", None) or {}
    lengths = []
    for own in filter(None, rope.values()) if _overrides.by_layer_type(rope) else [rope]:
        if own.get("rope_type") == "longrope":
            lengths.append(own.get("original_max_position_embeddings"))
        elif own.get("rope_type") == "dynamic":
            lengths.append(config.max_position_embeddings)
    return min(filter(None, lengths), default=None)


def load_tokenizer(folder: Path, config: Any = None) -> Any:
    """`config` is the folder's own, if that has been read already."""
    from transformers import AutoTokenizer

    advice = "Pass tokenizer=... to take one from elsewhere, or skip_tokenizer_init=True."
    if not any(any(folder.glob(name)) for name in ("tokenizer.json", "vocab.*", "*.model")):
        raise ModelLoadError(f"{folder} holds no tokenizer. {advice}")
    try:
        return AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)
    except Exception as error:
        if model := _unreadable_sentencepiece_model(folder):
            raise ModelLoadError(
                f"{folder} has {model} and no tokenizer.json. Reading that needs the extra "
                "corellm[sentencepiece]: pip install sentencepiece protobuf"
            ) from error
        raise ModelLoadError(f"Cannot load the tokenizer in {folder}: {error}. {advice}") from error


def _unreadable_sentencepiece_model(folder: Path) -> str | None:
    """The name of the folder's only tokenizer file, if the packages that read it are missing."""
    needed = "sentencepiece", "google", "google.protobuf"
    if (folder / "tokenizer.json").exists() or all(map(importlib.util.find_spec, needed)):
        return None
    return next((path.name for path in folder.glob("*.model")), None)
