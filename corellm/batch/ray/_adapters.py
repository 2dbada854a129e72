"""Finds the LoRA adapter that a row names in its `model` column."""

import os
import shutil
import tempfile
import threading
import weakref
from pathlib import Path, PurePosixPath
from typing import Any

import pyarrow.fs

import corellm


class Adapters:
    """`root` holds one adapter in each subfolder. Without it, a name is a folder or a hub id."""

    def __init__(self, root: str | None) -> None:
        self._root = root
        self._known: dict[str, Any] = {}
        self._lock = threading.Lock()

    def request(self, name: str) -> Any:
        if name not in self._known:
            with self._lock:
                if name not in self._known:
                    number = len(self._known) + 1
                    self._known[name] = corellm.LoRARequest(name, number, self._path(name))
        return self._known[name]

    def _path(self, name: str) -> str:
        if "://" in name:
            raise ValueError(
                f"The model {name!r} is a URL. Put its parent in dynamic_lora_loading_path, and "
                "only its name in the row."
            )
        if self._root is None:
            return name
        if name.startswith("/") or ".." in PurePosixPath(name).parts:
            raise ValueError(f"The model {name!r} lies outside dynamic_lora_loading_path.")
        if "://" not in self._root:
            return str(Path(self._root, name).expanduser().absolute())
        source, copy = f"{self._root.removesuffix('/')}/{name}", tempfile.mkdtemp("-adapter")
        try:
            pyarrow.fs.copy_files(source, copy)
            if not os.listdir(copy):
                raise FileNotFoundError("it is empty")
        except (OSError, ValueError) as error:
            shutil.rmtree(copy, ignore_errors=True)
            raise ValueError(f"Cannot fetch the adapter {source}: {error}") from None
        weakref.finalize(self, shutil.rmtree, copy, ignore_errors=True)
        return copy
