"""A speculation method of your own: guess that the last token repeats."""

from dataclasses import dataclass

from torch import Tensor

from corellm import LLM, SamplingParams
from corellm.layers import upload
from corellm.plugins import DraftRuntime, DraftStep, PluginContext, Proposer, hookimpl, option


class Repeat(Proposer):
    def __init__(self, count: int) -> None:
        self.max_drafts = count

    def attach(self, runtime: DraftRuntime) -> None:
        self.tokens, self.lengths = runtime.tokens, runtime.lengths

    def propose(self, step: DraftStep) -> Tensor:
        slots = upload(step.slots[step.sampled], self.tokens.device)
        last = self.tokens[slots, self.lengths[slots] - 1]
        return last[:, None].expand(-1, step.num_drafts)


@dataclass
class Options:
    repeat_drafts: int = option(0, "How many repeats of the last token to draft.", minimum=0)


class RepeatPlugin:
    @hookimpl
    def corellm_engine_options(self) -> type:
        return Options

    @hookimpl
    def corellm_proposer(self, context: PluginContext) -> Proposer | None:
        return Repeat(context.options.repeat_drafts) if context.options.repeat_drafts else None


if __name__ == "__main__":
    llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct", plugins=[RepeatPlugin], repeat_drafts=3)
    print(llm.generate("A googol is 10000000000", SamplingParams(temperature=0))[0]["text"])
    for metric in llm.get_metrics():
        if "spec_decode" in metric.name:
            print(metric)
