"""The user's side of an engine, which may be in another process: text in, and results out."""

from collections.abc import Mapping
from typing import Any

from corellm.core.request import NewRequest
from corellm.frontend.assets import Assets
from corellm.frontend.intake import EngineFacts, Intake, Prompt
from corellm.frontend.results import Result
from corellm.frontend.stats import RequestStats
from corellm.sampling_params import RequestOutputKind
from corellm.text.chat import ChatFormat


class Front:
    def __init__(self, assets: Assets, facts: EngineFacts) -> None:
        self.facts, self.chat_template = facts, assets.chat_template
        self._tokenizer, fields = assets.tokenizer, assets.plugins.request_fields
        self.intake = Intake(assets.args, facts, assets.tokenizer, assets.defaults, fields)
        self.stats = RequestStats()

    def read_chat(self, form: ChatFormat, messages: Any) -> Prompt:
        tokenizer = self.intake.tokenizer("chat")
        text = form.render(tokenizer, messages)
        return Prompt(text, tokenizer.encode(text, add_special_tokens=False), open_ended=True)

    def open(
        self,
        request_id: str,
        prompt: Any,
        params: Any,
        keywords: Mapping[str, Any],
        seed: int,
        output_kind: RequestOutputKind | None = None,
    ) -> tuple[Result, list[NewRequest]]:
        """Check one prompt, on any thread. Return its empty result, and the engine's requests."""
        intake = self.intake
        prompt = intake.read(prompt)
        params = intake.resolve(prompt, params, keywords)
        params.output_kind = output_kind or params.output_kind
        requests = intake.requests(prompt, params, seed)
        ids, record = [request.id for request in requests], self.stats.record
        result = Result(request_id, prompt, params, ids, self._tokenizer, intake.keywords, record)
        return result, requests
