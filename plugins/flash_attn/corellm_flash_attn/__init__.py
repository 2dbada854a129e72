"""`attention_backend="flash-attn"`: attention by the flash-attn-4 distribution."""

from collections.abc import Callable

from corellm.plugins import hookimpl

__all__: list[str] = []

REQUIRES_CONTRACT = 3


@hookimpl
def corellm_register_attention_backends(register: Callable[[str, str], None]) -> None:
    register("flash-attn", "corellm_flash_attn._backend:FlashAttention")
