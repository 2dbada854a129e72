"""`--config FILE.yaml`, as the flags that it stands for."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml


def expand(argv: Sequence[str], path: str) -> list[str]:
    """Return `argv` with the file's options ahead of its own."""
    try:
        settings = yaml.safe_load(Path(path).read_bytes()) or {}
    except (OSError, yaml.YAMLError) as error:
        raise ValueError(f"Cannot read --config {path}: {error}") from None
    if not isinstance(settings, dict):
        raise ValueError(f"--config {path} must hold lines of the form 'option: value'.")
    flags = [word for k, v in settings.items() for word in _words(str(k).replace("_", "-"), v)]
    # The later of two flags wins. The closing flag keeps a list from taking the words after it.
    return [argv[0], *flags, f"--config={path}", *argv[1:]]


def _words(name: str, value: Any) -> list[str]:
    if value is None or value == []:
        return []
    if isinstance(value, bool):
        return [f"--{name}" if value else f"--no-{name}"]
    if isinstance(value, list):
        return [f"--{name}", *map(_text, value)]
    return [f"--{name}={_text(value)}"]


def _text(value: Any) -> str:
    return json.dumps(value) if isinstance(value, dict) else str(value)
