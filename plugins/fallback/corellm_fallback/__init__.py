"""Runs transformers' own model, for an architecture that no other plugin provides."""

from typing import Any

from corellm.plugins import hookimpl


@hookimpl
def corellm_fallback_model(architecture: str, config: Any) -> type | None:
    from corellm_fallback._model import TransformersModel
    from corellm_fallback._screening import screen

    screen(architecture, config)
    return TransformersModel
