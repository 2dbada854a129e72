"""vLLM's `speculative_config`, checked."""

import difflib
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import PurePath
from typing import Any, Self

_WITH_MODEL = "draft_model", "eagle", "eagle3"
_METHODS = "ngram", *_WITH_MODEL, "mtp"
_NGRAM_NAMES = ("ngram", "[ngram]", "ngram_gpu")
_MOST = 32
_ONLY_FOR = {
    **dict.fromkeys(["prompt_lookup_max", "prompt_lookup_min"], ("ngram",)),
    **dict.fromkeys(["model", "revision"], _WITH_MODEL),
}


@dataclass(frozen=True)
class Config:
    method: str
    num_speculative_tokens: int
    model: str = ""
    revision: str | None = None
    prompt_lookup_max: int = 4
    prompt_lookup_min: int = 2
    disable_by_batch_size: int | None = None
    draft_tensor_parallel_size: int = 1
    adaptive: bool = True

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        values = {key: value for key, value in given.items() if value is not None}
        known = [field.name for field in fields(cls)]
        for key in values.keys() - known:
            nearest = difflib.get_close_matches(str(key), known, n=1)
            hint = f"Did you mean {nearest[0]!r}?" if nearest else f"It takes {', '.join(known)}."
            raise _refusal(f"{key!r} is not supported. {hint}")
        _settle_method(values)
        if "num_speculative_tokens" not in values:
            raise _refusal("num_speculative_tokens is required. 5 is a good start.")
        for key in ("num_speculative_tokens", "prompt_lookup_max", "prompt_lookup_min"):
            _check_count(values, key, _MOST)
        _check_count(values, "disable_by_batch_size", 2**31)
        if values.get("draft_tensor_parallel_size", 1) != 1:
            raise _refusal("draft_tensor_parallel_size must be 1: a draft model is not sharded.")
        if not isinstance(values.get("adaptive", True), bool):
            raise _refusal(f"adaptive must be true or false, got {values['adaptive']!r}.")

        longest = values.get("prompt_lookup_max", max(4, values.get("prompt_lookup_min", 0)))
        shortest = values.get("prompt_lookup_min", min(2, longest))
        if shortest > longest:
            raise _refusal(f"prompt_lookup_min ({shortest}) is over prompt_lookup_max ({longest}).")
        return cls(**values | {"prompt_lookup_max": longest, "prompt_lookup_min": shortest})


def _settle_method(values: dict[str, Any]) -> None:
    if values.get("model") in _NGRAM_NAMES:  # vLLM's older way to name the method
        values.setdefault("method", values.pop("model"))
    if "model" in values:
        if not isinstance(values["model"], str | os.PathLike):
            raise _refusal(f"model must be a folder or a hub id, got {values['model']!r}.")
        values["model"] = os.fspath(values["model"])
    # As in vLLM, a head's name may stand for the method, and each family has a name for "mtp".
    named = re.search(r"eagle3|eagle(?=-)", PurePath(values.get("model", "")).name.lower())
    method = values.get("method", named[0] if named else "draft_model")
    method = (
        "ngram" if method in _NGRAM_NAMES else "mtp" if str(method).endswith("_mtp") else method
    )
    values["method"] = method
    if method == "mtp":
        values.setdefault("num_speculative_tokens", 1)
    if method not in _METHODS:
        raise _refusal(
            f"the method {method!r} is unknown. Use one of {', '.join(_METHODS)}. Other "
            "methods come as plugins that implement corellm_proposer, with options of their own."
        )
    if method in _WITH_MODEL and not values.get("model"):
        raise _refusal('give a draft "model", or set "method" to "ngram".')
    for key, owners in _ONLY_FOR.items():
        if key in values and method not in owners:
            owner = " or ".join(map(repr, owners))
            raise _refusal(f"{key} belongs to the method {owner}, and this is {method!r}.")


def _check_count(values: Mapping[str, Any], key: str, most: int) -> None:
    value = values.get(key, 1)
    if type(value) is not int or not 1 <= value <= most:
        raise _refusal(f"{key} must be an integer from 1 to {most}, got {value!r}.")


def _refusal(reason: str) -> ValueError:
    return ValueError(f"speculative_config: {reason}")
