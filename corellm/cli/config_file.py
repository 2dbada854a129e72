"""`--config FILE.yaml`, as the flags that it stands for."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml


def expand(argv: Sequence[str], path: str) -> list[str]:
    """Return `argv` with the file's options added, but for those that it sets itself."""
    try:
        settings = yaml.safe_load(Path(path).read_bytes()) or {}
    except (OSError, yaml.YAMLError) as error:
        raise ValueError(f"Cannot read --config {path}: {error}") from None
    if not isinstance(settings, dict):
        raise ValueError(f"--config {path} must hold lines of the form 'option: value'.")
    names_model = len(argv) > 1 and not argv[1].startswith("-")
    flags = [
        word
        for name, value in settings.items()
        if not (name == "model" and names_model)
        for word in _words(str(name).replace("_", "-"), value)
    ]
    # The later of two flags wins. The closing flag keeps a list from taking the words after it.
    at = 1 + names_model
    return [*argv[:at], *flags, f"--config={path}", *argv[at:]]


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
