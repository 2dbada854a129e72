"""A checkpoint's files, mapped into memory so that only the parts that are used are read."""

import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from corellm.errors import ModelLoadError
from corellm.layers.experts import View
from corellm.layers.model import Model

_Entry = tuple[str, Sequence[int], Callable[[], Tensor]]  # a name, a shape, and what reads it


class StoredFiles(Mapping[str, Tensor]):
    """The tensors, by the names that a model's `rename_weight` gives them.

    A stack of experts appears as a tensor for each.
    """

    def __init__(self, model: Model, files: Sequence[Path]) -> None:
        self.folder = files[0].parent
        self._places: dict[str, tuple[Callable[[], Tensor], View]] = {}
        self.originals: dict[str, Callable[[], Tensor]] = {}  # by their names in the files
        for path in files:
            for key, shape, read in _entries(path):
                self.originals[key] = read
                for name, view in model._pieces(key, shape).items():
                    if name in self._places:
                        raise ModelLoadError(
                            f"{path} repeats a tensor that is stored already: {key}."
                        )
                    self._places[name] = read, view

    def __getitem__(self, name: str) -> Tensor:
        read, view = self._places[name]
        return view(read())

    def __contains__(self, name: object) -> bool:
        return name in self._places

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)


def tensor_readers(files: Sequence[Path]) -> dict[str, Callable[[], Tensor]]:
    """What reads each tensor of safetensors or .bin files, by its name there."""
    return {key: read for path in files for key, _, read in _entries(path)}


def stored_shapes(files: Sequence[Path]) -> dict[str, Sequence[int]]:
    return {key: shape for path in files for key, shape, _ in _entries(path)}


def _entries(path: Path) -> list[_Entry]:
    if path.suffix == ".bin":
        return _pickled(path)
    try:
        file = safe_open(path, "pt")
    except (SafetensorError, OSError) as error:
        raise ModelLoadError(f"{path} is damaged ({error}). Download it again.") from error
    keys = file.keys()
    return [(key, file.get_slice(key).get_shape(), partial(file.get_tensor, key)) for key in keys]


def _pickled(path: Path) -> list[_Entry]:
    """`weights_only` keeps a file from running code. Only torch's newer format can be mapped."""
    try:
        tensors = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        if not all(isinstance(key, str) for key in tensors):
            raise TypeError("a name is no string")
        return [(key, each.shape, each.detach) for key, each in tensors.items()]
    except Exception as error:
        raise ModelLoadError(
            f"{path} is damaged, or holds more than named tensors ({type(error).__name__}). "
            "Download it again. Code in a model's files is never run."
        ) from error
