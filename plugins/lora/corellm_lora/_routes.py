"""Adapters under `corellm serve`: their names as models, and the routes that change the set."""

import asyncio
import itertools
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fastapi import APIRouter, HTTPException
from fastapi.responses import PlainTextResponse
from pydantic import BaseModel, ConfigDict, Field

from corellm.plugins import ServerContext
from corellm_lora._request import LoRARequest

_MOST_NAMES = 4096


class UnloadAdapter(BaseModel):
    model_config = ConfigDict(extra="forbid")
    lora_name: str = Field(min_length=1, max_length=256)


class LoadAdapter(UnloadAdapter):
    lora_path: str = Field(min_length=1, max_length=4096)
    load_inplace: bool = False


@dataclass
class Served:
    server: ServerContext

    def __post_init__(self) -> None:
        self._adapters: dict[str, LoRARequest] = {}
        self._ids, self._changing = itertools.count(1), asyncio.Lock()

    def models(self) -> Mapping[str, Mapping[str, Any]]:
        return {name: {"lora_request": adapter} for name, adapter in list(self._adapters.items())}

    async def load(self, name: str, path: str, replace: bool = False) -> None:
        """A name is served only once its adapter has passed every check."""
        async with self._changing:
            old = self._adapters.get(name)
            if name in self.server.base_names or (old and not replace):
                hint = " Set load_inplace to replace it." if old else ""
                raise ValueError(f"The model name {name!r} is taken.{hint}")
            if not old and len(self._adapters) >= _MOST_NAMES:
                raise ValueError(f"{_MOST_NAMES} adapters are served already. Unload one first.")
            adapter = LoRARequest(name, next(self._ids), path)
            await self.server.llm.add_lora(adapter)
            self._adapters[name] = adapter
            if old:
                await self.server.llm.remove_lora(old.lora_int_id)

    async def unload(self, name: str) -> None:
        async with self._changing:
            if name not in self._adapters:
                raise HTTPException(404, f"No adapter is served as {name!r}.")
            await self.server.llm.remove_lora(self._adapters.pop(name).lora_int_id)


def add_routes(router: APIRouter, server: ServerContext) -> None:
    served, modules = Served(server), [*map(_parse_module, server.options.lora_modules or ())]
    server.serve_models(served.models)

    async def load_modules() -> None:
        for name, path in modules:
            await served.load(name, path)

    server.on_start(load_modules)
    if server.options.runtime_lora_dir is None:
        return
    root = Path(server.options.runtime_lora_dir).expanduser().resolve()
    if not root.is_dir():
        raise ValueError(f"--runtime-lora-dir {root} is not a folder.")

    @router.post("/v1/load_lora_adapter", response_class=PlainTextResponse)
    async def load_adapter(body: LoadAdapter) -> str:
        await served.load(body.lora_name, _inside(root, body.lora_path), body.load_inplace)
        return f"Loaded the adapter {body.lora_name!r}."

    @router.post("/v1/unload_lora_adapter", response_class=PlainTextResponse)
    async def unload_adapter(body: UnloadAdapter) -> str:
        await served.unload(body.lora_name)
        return f"Unloaded the adapter {body.lora_name!r}."


def _parse_module(text: str) -> tuple[str, str]:
    name, _, path = text.partition("=")
    if text.lstrip().startswith("{"):
        given = json.loads(text)
        name, path = given.pop("name", ""), given.pop("path", "")
        name = "" if given.keys() - {"base_model_name"} else name
    if not name or not path:
        raise ValueError(f'--lora-modules takes NAME=PATH or {{"name", "path"}}, got {text!r}.')
    return name, path


def _inside(root: Path, given: str) -> str:
    """The real path of a folder, which like its files must lie under `root`, links followed."""
    folder = Path(os.path.realpath(root / given))
    if folder.is_relative_to(root) and os.path.isdir(folder):
        files = [Path(os.path.realpath(file)) for file in folder.glob("adapter_*")]
        if all(file.is_relative_to(root) for file in files):
            return str(folder)
    # One answer for all cases, so that it tells nothing of what lies outside.
    raise ValueError(f"{given!r:.200} is not a folder inside this server's --runtime-lora-dir.")
