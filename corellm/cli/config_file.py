"""`--config FILE.yaml`, as the flags that it stands for."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml


def expand(argv: Sequence[str], path: str) -> list[str]:
    """Return `argv` with the file's options ahead of its own."""
    try:
        data = Path(path).read_bytes()
        settings = yaml.safe_load(data) or {}
        as_typed = yaml.load(data, yaml.BaseLoader) or {}  # where 0123 and 1.10 are still text
    except (OSError, yaml.YAMLError) as error:
        raise ValueError(f"Cannot read --config {path}: {error}") from None
    if not isinstance(settings, dict):
        raise ValueError(f"--config {path} must hold lines of the form 'option: value'.")
    flags = []
    for (name, typed), value in zip(as_typed.items(), settings.values(), strict=False):
        flags += _words(name.replace("_", "-"), value, typed)
    # The later of two flags wins. The closing flag keeps a list from taking the words after it.
    return [argv[0], *flags, f"--config={path}", *argv[1:]]


def _words(name: str, value: Any, typed: Any) -> list[str]:
    if value is None or value == []:
        return ["--api-key="] if name == "api-key" else []  # a key that went missing is refused
    if isinstance(value, bool):
        return [f"--{name}" if value else f"--no-{name}"]
    if isinstance(value, list):
        return [f"--{name}", *map(_text, value, typed)]
    return [f"--{name}={_text(value, typed)}"]


def _text(value: Any, typed: Any) -> str:
    return json.dumps(value, default=str) if isinstance(value, dict | list) else typed
