"""What a sentence-transformers model puts around a text: a prompt, or its chat template."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from corellm._checkpoint import Checkpoint
from corellm.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Framing:
    prompt: str = ""
    lower_case: bool = False
    template_options: dict[str, Any] | None = None
    """None if the text goes through no chat template."""

    @staticmethod
    def read(checkpoint: Checkpoint) -> "Framing":
        settings = checkpoint.optional("sentence_bert_config.json")
        model = checkpoint.optional("config_sentence_transformers.json")
        as_chat = (settings.get("modality_config") or {}).get("message")
        options = (settings.get("processing_kwargs") or {}).get("chat_template") or {}
        prompt = (model.get("prompts") or {}).get(model.get("default_prompt_name")) or ""
        return Framing(prompt, bool(settings.get("do_lower_case")), options if as_chat else None)

    def encode(
        self, tokenizer: Tokenizer, texts: Sequence[str], limit: int | None, special: bool
    ) -> tuple[list[int], int | None]:
        """As `Tokenizer.encode_within`."""
        if self.template_options is None:
            texts = [self._cased(text) for text in (self.prompt + texts[0], *texts[1:])]
            return tokenizer.encode_within(texts, limit, special)
        ids = self._chat(tokenizer, texts)
        if limit is None or len(ids) <= limit:
            return ids, None
        # The template's end stays, since the last token is often the one that is pooled.
        one, other = (self._chat(tokenizer, [filler] * len(texts))[::-1] for filler in "01")
        common = takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))
        end = [token for token, _ in common][::-1]
        if len(end) >= limit:
            raise ValueError(f"Truncated to {limit} tokens, only the chat template would be left.")
        return ids[: limit - len(end)] + end, None

    def _cased(self, text: str) -> str:
        return text.lower() if self.lower_case else text

    def _chat(self, tokenizer: Tokenizer, texts: Sequence[str]) -> list[int]:
        roles = ["user"] if len(texts) == 1 else ["query", "document"]
        turns = [("system", self.prompt)] * bool(self.prompt) + [*zip(roles, texts, strict=True)]
        messages = [{"role": role, "content": content} for role, content in turns]
        try:
            text = tokenizer.hf.apply_chat_template(
                messages, tokenize=False, **self.template_options or {}
            )
        except Exception as error:
            raise ValueError(f"The model's chat template failed: {error}") from error
        if not all(given.strip() in text for given in texts):
            raise ValueError(f"The model's chat template leaves out one of the roles {roles}.")
        return tokenizer.encode(self._cased(text), add_special_tokens=False)
