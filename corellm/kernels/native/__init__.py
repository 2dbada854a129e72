"""The CPU's kernels in C. They are compiled for this very CPU on first use, and kept on disk."""

import ctypes
import hashlib
import logging
import os
import platform
import re
import shlex
import subprocess
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch

logger = logging.getLogger("corellm")

_HERE = Path(__file__).parent
_TYPES = {torch.float32: [], torch.bfloat16: ["-DBFLOAT16"]}
_FLAGS = [
    "-O2",
    "-fopenmp",
    "-fPIC",
    "-fno-fast-math",
    "-ffp-contract=off",
    "-fno-strict-aliasing",
]
# Each function takes so many pointers, then floats, then integers.
_SIGNATURES = {
    "rms_norm": (3, 2, 3),
    "linear": (6, 1, 5),
    "routed": (4, 0, 7),
    "choose_experts": (4, 1, 7),
    "combine": (4, 0, 5),
    "rotate_and_cache": (7, 2, 7),
    "attend": (8, 2, 11),
    "convolve": (7, 0, 8),
    "gated_delta": (12, 0, 10),
    "sample": (6, 0, 4),
    "score": (4, 0, 4),
}
_Signatures = tuple[tuple[str, tuple[int, int, int]], ...]


def library(dtype: torch.dtype) -> ctypes.CDLL | None:
    """corellm's own kernels. None if there are none for `dtype`, or they cannot be built here."""
    return build_library(_HERE, _SIGNATURES, dtype)


def build_library(
    folder: str | Path, signatures: Mapping[str, tuple[int, int, int]], dtype: torch.dtype
) -> ctypes.CDLL | None:
    """Compile a folder's C files for this CPU, or reuse an earlier build.

    They may include "vectors.h", whose `element` is `dtype`, and "products.h". `signatures` gives
    the number of pointers, then of floats, then of int64 that each function takes. The result is
    None for a `dtype` other than float32 and bfloat16, or if the build fails: use plain torch then.
    """
    choice = os.environ.get("CORELLM_CPU_KERNELS") or "native"
    if choice not in ("native", "torch"):
        raise ValueError(f"CORELLM_CPU_KERNELS must be 'native' or 'torch', got {choice!r}.")
    if choice == "torch" or dtype not in _TYPES:
        return None
    compiler, *own = shlex.split(os.environ.get("CC", "")) or ["cc"]
    target = [] if any(word.startswith("-march") for word in own) else ["-march=native"]
    command = compiler, *own, *target, *_FLAGS, *_TYPES[dtype]
    return _load(command, Path(folder).absolute(), tuple(signatures.items()))


@cache
def _load(command: tuple[str, ...], sources: Path, signatures: _Signatures) -> ctypes.CDLL | None:
    digest = hashlib.sha256(repr((command, _processor())).encode())
    for source in sorted({*sources.glob("*.[ch]"), *_HERE.glob("*.h")}):
        digest.update(source.read_bytes())
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    kept = home / "corellm" / f"kernels-{digest.hexdigest()[:32]}.so"
    with suppress(OSError):
        return _open(kept, signatures)
    try:
        with tempfile.TemporaryDirectory(dir=_usable(kept.parent), prefix="corellm-") as folder:
            built = _compile(command, sources, Path(folder))
            loaded = _open(built, signatures)
            with suppress(OSError):
                built.replace(kept)  # at once, since other processes may be looking
            return loaded
    except OSError as error:
        logger.warning(
            "The CPU's kernels could not be built, so corellm runs in plain torch, which is "
            "slower. Install gcc, or set CORELLM_CPU_KERNELS=torch to hide this. Cause: %.500s",
            error,
        )
        return None


def _processor() -> str:
    """What `-march=native` depends on. Machines of different kinds may share a home folder."""
    with suppress(OSError):
        about = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
        return str(re.findall(r"^(?:model name|flags|Features|CPU part)\s*:.*", about, re.M))
    return str(platform.uname())


def _usable(folder: Path) -> Path | None:
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder if os.access(folder, os.W_OK) else None


def _compile(command: tuple[str, ...], sources: Path, folder: Path) -> Path:
    def start(*words: str | Path) -> subprocess.Popen[bytes]:
        return subprocess.Popen([*command, *words], cwd=folder, stderr=subprocess.PIPE)

    def finish(*processes: subprocess.Popen[bytes]) -> None:
        messages = [process.communicate()[1] for process in processes]
        for process, message in zip(processes, messages, strict=True):
            if process.returncode:
                raise OSError(f"{command[0]} failed. {message.decode(errors='replace')}")

    finish(*[start("-I", _HERE, "-x", "c", "-c", source) for source in sources.glob("*.c")])
    finish(start("-shared", *folder.glob("*.o"), "-lm", "-o", "kernels.so"))
    return folder / "kernels.so"


def _open(path: Path, signatures: _Signatures) -> ctypes.CDLL:
    loaded = ctypes.CDLL(str(path))
    kinds = ctypes.c_void_p, ctypes.c_float, ctypes.c_int64
    for name, counts in signatures:
        function = getattr(loaded, name)
        function.argtypes = [k for k, n in zip(kinds, counts, strict=True) for _ in range(n)]
        function.restype = None
    return loaded
