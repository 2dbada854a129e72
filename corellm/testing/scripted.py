"""A model that favours the tokens that a test chooses."""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from corellm.layers import Batch, CausalLM, LayerContext
from corellm.plugins import hookimpl
from corellm.testing.checkpoints import byte_tokenizer

Script = Callable[[int, int], Mapping[int, float]]


def scripted_checkpoint(folder: str | Path, words: Sequence[str] = (), **config: Any) -> Path:
    """Write the folder for a ScriptedModel, with `byte_tokenizer(words)`."""
    tokenizer = byte_tokenizer(words)
    tokenizer.save_pretrained(folder)
    settings = {
        "architectures": ["ScriptedForCausalLM"],
        "vocab_size": len(tokenizer) + 8,
        "max_position_embeddings": 2048,
    }
    Path(folder, "config.json").write_text(json.dumps(settings | config))
    save_file({}, Path(folder, "model.safetensors"))
    return Path(folder)


class ScriptedModel:
    """A plugin for `LLM(scripted_checkpoint(...), plugins=[this], device="cpu")`.

    `script(token, position)` gives logits for what follows `token` at `position`. All others are 0.
    It may be replaced between calls.
    """

    name = "scripted"

    def __init__(self, script: Script = lambda token, position: {}) -> None:
        self.script = script

    def say(self, tokens: Sequence[int], after: int) -> None:
        """Favour `tokens`, one by one, behind a prompt of `after` tokens, and then </s>."""
        by_position = dict(enumerate(tokens, after - 1))
        self.script = lambda token, position: {by_position.get(position, 257): 30.0}

    @hookimpl
    def corellm_register_models(self, register: Callable[[str, type], None]) -> None:
        plugin = self

        class ScriptedForCausalLM(CausalLM):
            def __init__(self, context: LayerContext, config: Any) -> None:
                super().__init__(context, config)
                self.vocab_size = config.vocab_size

            def embed(self, token_ids: Tensor) -> Tensor:
                return token_ids

            def forward(self, x: Tensor, batch: Batch) -> Tensor:
                return torch.stack([x.long(), batch.positions], dim=1)

            def logits(self, hidden: Tensor) -> Tensor:
                logits = torch.zeros(len(hidden), self.vocab_size)
                for row, (token, position) in enumerate(hidden.tolist()):
                    if favoured := plugin.script(token, position):
                        logits[row, list(favoured)] = torch.tensor([*favoured.values()]).float()
                return logits.to(hidden.device)

        register("ScriptedForCausalLM", ScriptedForCausalLM)
