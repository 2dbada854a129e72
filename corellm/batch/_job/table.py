"""Answers the rows of a table: with text, an embedding or probabilities, by the model's kind."""

import asyncio
from collections.abc import Mapping
from typing import Any

from corellm.async_llm import AsyncLLM
from corellm.batch._job.options import Job, changed, refuse
from corellm.batch._job.prompts import Prompts
from corellm.batch._job.rows import Outcome, Row, Status
from corellm.errors import EngineDeadError, PluginError
from corellm.outputs import RequestOutput
from corellm.pooling_params import PoolingParams
from corellm.sampling_params import RequestOutputKind, SamplingParams
from corellm.server.chat import Parsers
from corellm.text.chat import ChatFormat

_MAX_TOKENS = 256  # of a plain completion. A chat or a schema has an end of its own.
_POOLED_COLUMNS = {"embed": "embedding", "classify": "probabilities"}


class Generator:
    def __init__(self, llm: AsyncLLM, job: Job, schema: Any, as_json: bool) -> None:
        self._llm, self._front, options = llm, llm._client.front, job.table
        tokenizer = self._front.intake.tokenizer("A table")
        system, variables = options.system_prompt, options.chat_template_kwargs
        self._is_chat = options.chat or system is not None or variables is not None
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self._format = ChatFormat(self._front.chat_template, template_kwargs=variables)
        self._settings = job.sampling | {"output_kind": RequestOutputKind.FINAL_ONLY}
        self._settings["truncate_prompt_tokens"] = options.truncate_prompt_tokens
        self._has_schema = schema is not None
        if self._has_schema:
            self._settings["structured_outputs"] = {"json": schema}

        self._reasoning = parser = Parsers(job.server, job.plugins).reasoning(self._has_schema)
        thinks = parser and any(marker in tokenizer.hf.get_vocab() for marker in parser.markers)
        if parser and tokenizer.any_special(parser.markers):
            self._settings["skip_special_tokens"] = False
        self.columns = {"generated_text": "text"}
        if thinks or (parser and job.server.reasoning_parser):
            self.columns["reasoning"] = "text"
        if self._has_schema and as_json:
            self.columns["parsed"] = "json"
        self.columns["finish_reason"] = "text"
        self.columns |= dict.fromkeys(["num_input_tokens", "num_generated_tokens"], "integer")

    async def rehearse(self) -> None:
        """Raise now what would fail every row, such as a bad schema or no chat template."""
        if self._is_chat:
            self._format.render(self._front.intake.tokenizer("chat"), self._messages("Hello"))
        if self._has_schema:
            await self._generate([0], self._settings | {"min_tokens": 0, "max_tokens": 1}, {})

    def _messages(self, prompt: Any) -> list[Any]:
        if isinstance(prompt, str):
            return [*self._opening, {"role": "user", "content": prompt}]
        if not isinstance(prompt[0], dict):
            raise ValueError(f"A chat needs text or messages, got {prompt!r:.100}.")
        return [*self._opening, *prompt]

    async def _generate(self, prompt: Any, settings: Any, keywords: Any) -> RequestOutput:
        outputs = self._llm.generate(prompt, SamplingParams(**settings), **keywords)
        return [output async for output in outputs][-1]

    async def run(self, prompt: Any, seed: int | None, keywords: dict[str, Any]) -> dict[str, Any]:
        settings: dict[str, Any] = self._settings | {"seed": seed}
        if self._is_chat or isinstance(prompt[0], dict):
            messages = self._messages(prompt)
            prompt = await asyncio.to_thread(self._front.read_chat, self._format, messages)
        elif not self._has_schema and "max_tokens" not in self._front.intake.defaults:
            settings.setdefault("max_tokens", max(_MAX_TOKENS, settings.get("min_tokens", 0)))
        output = await self._generate(prompt, settings, keywords)
        own, error = output.outputs[0], output.error
        thought, text = "", own.text
        if "reasoning" in self.columns:
            thought, text = self._reasoning(output.prompt or "").feed(text, True)
        if self._has_schema and own.finish_reason == "length" and not error:
            error = (
                f"The JSON was cut off after {len(own.token_ids)} tokens. "
                "Raise --max-tokens or --max-model-len."
            )
        return {
            "generated_text": text,
            "reasoning": thought,
            "parsed": own.plugin_fields.get("parsed"),
            "finish_reason": own.finish_reason,
            "num_input_tokens": len(output.prompt_token_ids),
            "num_generated_tokens": len(own.token_ids),
            "error": error,
        }


class Pooler:
    def __init__(self, llm: AsyncLLM, job: Job) -> None:
        names = "chat", "system_prompt", "chat_template_kwargs", "schema"
        given = {name: value for name, value in changed(job.table).items() if name in names}
        refuse(given | changed(job.server), "this model does not generate text")
        if (task := llm.supported_tasks[0]) not in _POOLED_COLUMNS:
            raise ValueError(
                f"This model's task is {task}, which gives a result for each token. A table needs "
                "a model that generates, embeds or classifies. Use LLM.encode for this one."
            )
        self._llm, self._column = llm, _POOLED_COLUMNS[task]
        self._params = PoolingParams(truncate_prompt_tokens=job.table.truncate_prompt_tokens)
        self.columns = {self._column: "vector", "num_input_tokens": "integer"}

    async def run(self, prompt: Any, seed: int | None, keywords: dict[str, Any]) -> dict[str, Any]:
        if isinstance(prompt[0], dict):
            raise ValueError("This model takes text or token ids, and not the messages of a chat.")
        [output] = [each async for each in self._llm.encode(prompt, self._params, **keywords)]
        if output.error:
            return {"finish_reason": "error", "error": output.error}
        tokens = len(output.prompt_token_ids)
        return {self._column: output.outputs.data.tolist(), "num_input_tokens": tokens}


class Table:
    def __init__(
        self, model: Generator | Pooler, prompts: Prompts, adapters: Mapping[str, Any], unit: str
    ) -> None:
        self._model, self._prompts, self._adapters, self._unit = model, prompts, adapters, unit
        self.columns = model.columns | {"error": "text"}

    async def answer(self, row: Row, seed: int | None) -> Outcome:
        result: dict[str, Any] = {"error": row.error}
        try:
            if not row.error:
                prompt = self._prompts.prompt(row.values)
                result = await self._model.run(prompt, seed, self._keywords(row))
        except ValueError as error:
            result = {"error": str(error)}
        except (PluginError, EngineDeadError) as error:
            result = {"finish_reason": "error", "error": str(error)}
        if not result.get("error"):
            return Outcome(result)
        reason = f"{self._unit} {row.line}: {result['error']}"
        status = Status.DROPPED if result.get("finish_reason") == "error" else Status.FAILED
        return Outcome(result | {"error": reason}, status, reason)

    def _keywords(self, row: Row) -> dict[str, Any]:
        if not (name := self._prompts.adapter(row.values)):
            return {}
        if name not in self._adapters:
            raise ValueError(
                f"The adapter {name!r:.200} is neither a folder nor a name in --lora-modules."
            )
        return {"lora_request": self._adapters[name]}
