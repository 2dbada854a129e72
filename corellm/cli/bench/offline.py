"""`corellm bench throughput` and `latency`, which run an engine in this process."""

import json
import platform
import time
from dataclasses import fields
from typing import Any

from corellm.cli.bench.datasets import Dataset
from corellm.cli.bench.figures import Measurement, Outcome
from corellm.cli.bench.options import Plan, Task
from corellm.cli.bench.requests import Model, RandomRequests, Request, is_chat
from corellm.config import EngineArgs, PoolerConfig
from corellm.pooling_params import PoolingParams
from corellm.sampling_params import SamplingParams
from corellm.text.chat import ChatFormat

_Prepared = tuple[list[Any], Any]
"""A request's prompts as the engine takes them, and their settings."""


def measure(plan: Plan, dataset: Dataset, args: EngineArgs) -> Measurement:
    from corellm.llm import LLM

    # Graphs are captured first, so that the timed requests do not wait for that.
    with LLM(**vars(args) | {"capture_at_start": args.capture_at_start is not False}) as llm:
        runner = _Runner(llm, plan)
        plan.check_task(runner.task)
        model = Model(runner.task, llm.frontend.limits.vocab_size, runner.count_tokens)
        random = RandomRequests(plan, model)
        if plan.kind == "latency":
            size = plan.load.batch_size
            batches = [random.make(size) for _ in range(plan.load.num_iters)]
        else:
            size, batches = 1, [dataset.requests(model)]
        for _ in range(plan.load.num_warmups):
            runner.run(random.warm_up(size))
        outcomes, rounds = zip(*map(runner.run, batches), strict=True)
        return Measurement(
            args.model,
            runner.task,
            [outcome for batch in outcomes for outcome in batch],
            sum(rounds),
            _describe(llm, args),
            list(rounds) if plan.kind == "latency" else [],
        )


class _Runner:
    def __init__(self, llm: Any, plan: Plan) -> None:
        self._llm, self._frontend, self._plan = llm, llm.frontend, plan
        tasks = llm.supported_tasks
        is_reranker = "classify" in tasks and "score" in tasks
        self.task: Task = "complete" if "generate" in tasks else "embed"
        if (is_reranker or plan.data.query_column) and not plan.is_random:
            self._frontend.require("score")
            self.task = "score"
        # A file's long texts are cut to fit, unless --pooler-config says what becomes of them.
        config = getattr(llm.frontend.setup.pipeline, "defaults", PoolerConfig())
        has_rule = config.enable_chunked_processing or config.truncate_prompt_tokens
        keep = None if plan.is_random or has_rule else -1
        self._pooling = PoolingParams(truncate_prompt_tokens=keep)
        if self.task == "complete":  # a bad flag is no fault of any one request
            self._frontend.opener(SamplingParams(**plan.sampling), {})

    def count_tokens(self, text: str) -> int:
        return len(self._llm.get_tokenizer()(text, verbose=False).input_ids)

    def run(self, requests: list[Request]) -> tuple[list[Outcome], float]:
        """Time the requests that the engine will take, as one batch."""
        outcomes, prepared = [Outcome() for _ in requests], {}
        for at, request in enumerate(requests):
            try:
                prepared[at] = self._prepare(request)
            except ValueError as error:
                outcomes[at] = Outcome.failed(request.origin, error)
        owners = [at for at, (prompts, _) in prepared.items() for _ in prompts]
        prompts = [prompt for own, _ in prepared.values() for prompt in own]
        params = [prepared[at][1] for at in owners]
        call = self._llm.generate if self.task == "complete" else self._llm.encode

        start = time.perf_counter()
        results = call(prompts, params, use_tqdm=False)
        seconds = time.perf_counter() - start

        for at, result in zip(owners, results, strict=True):
            outcome = outcomes[at]
            outcome.input_len += len(result.prompt_token_ids)
            outcome.cached_len += result.num_cached_tokens
            if result.error:
                outcome.error = Outcome.failed(requests[at].origin, result.error).error
            elif self.task == "complete":
                outcome.output_len, outcome.text = len(result["token_ids"]), result["text"]
        return outcomes, seconds

    def _prepare(self, request: Request) -> _Prepared:
        """Check a request before the clock starts, since one bad prompt would stop its batch."""
        frontend, prompts, params = self._frontend, request.prompts, self._pooling
        if self.task == "complete":
            return self._prepare_completion(request)
        if request.query is not None:
            scoring = frontend.scoring(request.query, prompts, params)
            prompts, params = scoring.prompts, scoring.params
        for prompt in prompts:
            frontend.opener(params, {})("check", prompt, 0)
        return prompts, params

    def _prepare_completion(self, request: Request) -> _Prepared:
        frontend, [prompt] = self._frontend, request.prompts
        if is_chat(prompt):
            if not (frontend.chat_template or self._llm.get_tokenizer().chat_template):
                raise ValueError("The model has no chat template. Pass --skip-chat-template.")
            prompt = frontend.read_chat(ChatFormat(), prompt)
        params = SamplingParams(n=1, max_tokens=request.output_len, **self._plan.sampling)
        result, _ = frontend.opener(params, {})("check", prompt, 0)
        if result.params.max_tokens < request.output_len:
            raise ValueError(
                f"A prompt of {len(result.prompt.token_ids)} tokens and an output of "
                f"{request.output_len} exceed the context. Lower --output-len or --input-len."
            )
        return [prompt], params


def _describe(llm: Any, args: EngineArgs) -> dict[str, Any]:
    """The engine's options, with the values that it chose for those that were left to it."""
    import torch

    options = {each.name: getattr(args, each.name) for each in fields(args)}
    options |= options.pop("plugin_options")
    del options["hf_token"]
    dtype, device = llm.apply_model(_placement)[0]
    limits = llm.frontend.limits
    options |= {"dtype": dtype, "device": device, "torch": torch.__version__}
    options |= {"max_model_len": limits.max_model_len, "max_num_seqs": limits.max_num_seqs}
    options["hardware"] = (
        torch.cuda.get_device_name(device)
        if device.startswith("cuda")
        else f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
    )
    kept = {name: value for name, value in options.items() if value is not None}
    return dict(json.loads(json.dumps(kept, default=str)))


def _placement(model: Any) -> tuple[str, str]:
    weight = max(model.parameters(), key=lambda each: each.numel())
    return str(weight.dtype).removeprefix("torch."), str(weight.device)
