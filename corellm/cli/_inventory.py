"""What each installed plugin provides. Unlike an engine, this goes on past any fault."""

import pkgutil
import sys
import textwrap
from collections.abc import Mapping
from contextlib import redirect_stdout
from dataclasses import dataclass, field, fields
from importlib.machinery import PathFinder
from importlib.metadata import EntryPoint, entry_points
from importlib.util import find_spec

from corellm.config import EngineArgs
from corellm.plugins import hookspecs
from corellm.plugins.discovery import PluginSet

_HOOKS = [name for name in vars(hookspecs) if name.startswith("corellm_")]


@dataclass
class Entry:
    """Its fields are the keys of `corellm plugins list --json`."""

    name: str
    distribution: str | None
    version: str | None
    module: str
    error: str | None = None
    architectures: list[str] = field(default_factory=list)
    options: list[str] = field(default_factory=list)
    server_options: list[str] = field(default_factory=list)
    request_fields: list[str] = field(default_factory=list)
    parsers: list[str] = field(default_factory=list)
    hooks: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        lines = [f"{self.name} ({self.distribution} {self.version})"]
        rows = {"broken": self.error} if self.error else {}
        rows |= {k: ", ".join(v) for k, v in vars(self).items() if v and isinstance(v, list)}
        for label, text in rows.items():
            start = f"  {label.replace('_', ' ')}:".ljust(18)
            rest = textwrap.wrap(text, 82, break_long_words=False, break_on_hyphens=False)
            lines.append(start + ("\n" + " " * len(start)).join(rest))
        return "\n".join(lines)


def installed() -> list[Entry]:
    points = {(point.name, point.value): point for point in entry_points(group="corellm")}
    together = _no_plugins()
    with redirect_stdout(sys.stderr):  # what a plugin prints as it loads must not spoil the JSON
        return [_inspect(points[key], together) for key in sorted(points)]


def _no_plugins() -> PluginSet:
    return PluginSet(reserved=EngineArgs.__dataclass_fields__, discover=False)


def _inspect(point: EntryPoint, together: PluginSet) -> Entry:
    name, owner, alone = point.name, point.dist, _no_plugins()
    entry = Entry(
        name, owner.name if owner else None, owner.version if owner else None, point.value
    )
    try:
        plugin = pkgutil.resolve_name(point.value)
        alone.add(name, plugin)
        entry.architectures = sorted(alone.models)
        entry.options = list(alone.option_owners)
        if server_options := alone.server_option_types.get(name):
            entry.server_options = [option.name for option in fields(server_options)]
        entry.request_fields = list(alone.request_fields)
        entry.parsers = sorted(alone.parsers)
        entry.hooks = [hook for hook in _HOOKS if alone.implementing(hook)]
        together.add(name, plugin)  # for a clash with an earlier one
        _require_modules(alone.models)
    except (Exception, SystemExit) as error:
        entry.error = f"{type(error).__name__.lstrip('_')}: {error}"
    return entry


def _require_modules(models: Mapping[str, str | type]) -> None:
    """Look for each lazy model's module without importing it, which would import torch."""
    for architecture, model in models.items():
        if not isinstance(model, str) or ":" not in model:
            continue
        path, *parts = model.partition(":")[0].split(".")
        spec = find_spec(path)
        for part in parts:
            path = f"{path}.{part}"
            spec = spec and PathFinder.find_spec(path, spec.submodule_search_locations or [])
        if spec is None:
            raise ModuleNotFoundError(f"{architecture} is {model!r}, and there is no such module.")
