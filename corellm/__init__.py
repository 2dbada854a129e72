"""corellm: an LLM inference engine with a small core, plugins and vLLM's interface."""

from typing import TYPE_CHECKING, Any

from corellm import compat as _compat

if TYPE_CHECKING:
    from corellm.async_llm import AsyncLLM
    from corellm.config import AsyncEngineArgs, EngineArgs
    from corellm.llm import LLM
    from corellm.outputs import CompletionOutput, RequestOutput
    from corellm.pooling_params import PoolingParams
    from corellm.sampling_params import SamplingParams

__version__ = "0.1.0"
__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLM",
    "CompletionOutput",
    "EngineArgs",
    "PoolingParams",
    "RequestOutput",
    "SamplingParams",
]


def __getattr__(name: str) -> Any:
    # Names load on first use, so that importing corellm does not import torch.
    return _compat.resolve(__name__, name)


_compat.install()
