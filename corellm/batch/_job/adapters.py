"""The LoRA adapters that a job's rows may name."""

import json
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

from corellm import compat
from corellm.batch._job.options import Job

if TYPE_CHECKING:
    from corellm.async_llm import AsyncLLM


def named_adapters(job: Job) -> dict[str, str]:
    """The paths in --lora-modules, by name."""
    found = {}
    for text in getattr(job.plugin_options.get("lora"), "lora_modules", None) or ():
        name, _, path = text.partition("=")
        if text.lstrip().startswith("{"):
            given = json.loads(text)
            name, path = given.get("name"), given.get("path")
        if not name or not path:
            raise ValueError(f'--lora-modules takes NAME=PATH or {{"name", "path"}}, got {text!r}.')
        if name in found:
            raise ValueError(f"--lora-modules gives the name {name!r} twice.")
        found[name] = path
    return found


async def load_adapters(
    llm: "AsyncLLM", paths: Mapping[str, str], named: Collection[str]
) -> dict[str, Any]:
    """A fault in a `named` one stops the job. One that only rows point to fails those rows."""
    adapters = {}
    for number, (name, path) in enumerate(paths.items(), 1):
        adapters[name] = compat.resolve("corellm", "LoRARequest")(name, number, path)
        if name in named:
            await llm.add_lora(adapters[name])
    return adapters
