"""Pickles for a worker, whose interpreter has not run the user's script."""

import io
import sys
from contextlib import ExitStack
from functools import cache
from types import FunctionType
from typing import Any

import cloudpickle


@cache
def _importable(package: str) -> bool:
    return any(finder.find_spec(package, None) for finder in sys.meta_path)


class _Pickler(cloudpickle.Pickler):
    """cloudpickle sends the code of `__main__`. This does so for every module that a worker could
    not import, such as one that a test runner loaded from a path."""

    def __init__(self, file: io.BytesIO, cleanup: ExitStack) -> None:
        super().__init__(file)
        self._cleanup, self._seen = cleanup, {"__main__"}

    def reducer_override(self, value: Any) -> Any:
        name = value.__module__ if isinstance(value, type | FunctionType) else None
        if name in sys.modules and name not in self._seen:
            self._seen.add(name)
            package = name.partition(".")[0]
            if not _importable(package):
                cloudpickle.register_pickle_by_value(sys.modules[name])
                self._cleanup.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
        return super().reducer_override(value)


def dumps(value: Any) -> bytes:
    file = io.BytesIO()
    with ExitStack() as cleanup:
        _Pickler(file, cleanup).dump(value)
    return file.getvalue()
