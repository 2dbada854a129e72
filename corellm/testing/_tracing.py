"""Finds the first layer at which an engine's model departs from the reference."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from corellm.layers import Attention, Batch, RowLinear, ShardedLayer
from corellm.plugins import (
    ModelExtension,
    PluginContext,
    Prepared,
    RequestHandler,
    RequestView,
    hookimpl,
)
from corellm.testing._specimen import stacked_layers


@dataclass
class Sample:
    """A sequence that an engine ran, and the model that it should agree with."""

    prompt: list[int]
    token_ids: list[int]
    """All that went through the model."""
    reference: Any
    pair_start: int | None = None

    def run_reference(self, module: Any) -> Any:
        """`module` is the reference, or its body."""
        inputs = {"input_ids": torch.tensor([self.token_ids])}
        if self.pair_start is not None:
            positions = torch.arange(len(self.token_ids))
            inputs["token_type_ids"] = (positions >= self.pair_start).long()[None]
        with torch.no_grad():
            return module(**inputs)


@dataclass(frozen=True)
class _Probe:
    """A value that both models compute: a module's input or its output."""

    layer: int | None
    """None is the model's whole body."""
    path: str = ""
    is_input: bool = False


_EMBEDDINGS, _FINAL = _Probe(0, is_input=True), _Probe(None)


class Tracer(ModelExtension, RequestHandler):
    """A plugin that keeps rank 0's values, by prompt and position. It needs an eager engine."""

    name = "corellm.testing"

    def __init__(self) -> None:
        self._prompts: dict[int, tuple[int, ...]] = {}  # by slot
        self._rows: list[tuple[tuple[int, ...] | None, int]] = []  # of the pass that is running
        self._values: dict[_Probe, dict[Any, Tensor]] = {}  # in the order that they are computed
        self._path, self._depth = "", 0

    @hookimpl
    def corellm_request_handler(self, context: PluginContext) -> RequestHandler:
        return self

    @hookimpl
    def corellm_model_extension(self, context: PluginContext) -> ModelExtension:
        self._config = context.engine.config
        return self if context.engine.rank == 0 else ModelExtension()

    def prepare(self, request: RequestView) -> Prepared:
        return Prepared()

    def on_admit(self, request: RequestView, state: Any) -> None:
        self._prompts[request.slot] = tuple(request.token_ids[: request.num_prompt_tokens])

    def attach(self, model: nn.Module) -> None:
        self._path, layers = stacked_layers(model, self._config)
        self._depth = len(layers)
        model.register_forward_pre_hook(lambda _, arguments: self._begin(arguments[1]))
        for probe in _probes(layers):
            _watch(model, layers, probe, partial(self._keep, probe))

    def _begin(self, batch: Batch) -> None:
        prompts = map(self._prompts.get, batch.slots.tolist())
        self._rows = list(zip(prompts, batch.positions.tolist(), strict=True))

    def _keep(self, probe: _Probe, value: Tensor) -> None:
        # A rejected draft's row is replaced when the true token runs at its position.
        if len(value) == len(self._rows):
            self._values.setdefault(probe, {}).update(zip(self._rows, value, strict=True))

    def first_difference(self, samples: Sequence[Sample], tolerance: float) -> tuple[str, str]:
        """The layer's name, and a phrase on where it differs."""
        wrong: dict[_Probe, int] = {}  # the first position at which each does
        for sample in samples:
            for probe, position in self._compare(sample, tolerance):
                wrong[probe] = min(position, wrong.get(probe, position))
        if _EMBEDDINGS in wrong:
            return "the embeddings", f"from position {wrong[_EMBEDDINGS]}"
        for index in range(self._depth):
            inside = [probe for probe in self._values if probe.layer == index and probe in wrong]
            if inside and (_Probe(index) in wrong or _Probe(index) not in self._values):
                side = "input" if inside[0].is_input else "output"
                place = f"the {side} of {inside[0].path}" if inside[0].path else "its output"
                return f"{self._path}.{index}", f"at {place}, from position {wrong[inside[0]]}"
        if _FINAL not in wrong:
            return "the output head", "as the hidden states before it agree"
        if not self._depth:
            return "the model's body", "which has no ModuleList of layers to look into"
        return "the final norm", "or whatever else follows the last layer"

    def _compare(self, sample: Sample, tolerance: float) -> Iterator[tuple[_Probe, int]]:
        body, expected = sample.reference.base_model, dict[_Probe, Tensor]()
        layers = stacked_layers(body, body.config)[1]
        with ExitStack() as hooks:
            for probe in self._values:
                if hook := _watch(body, layers, probe, partial(expected.__setitem__, probe)):
                    hooks.enter_context(hook)
            sample.run_reference(body)
        prompt = tuple(sample.prompt)
        for probe, rows in expected.items():
            if len(rows) != len(sample.token_ids):
                continue
            limit = tolerance / 10 * rows.abs().max()  # a fault grows on its way to the logits
            for position, row in enumerate(rows):
                found = self._values[probe].get((prompt, position))
                if found is None or len(found) > len(row):
                    continue
                if not (found - row[: len(found)]).abs().max() <= limit:  # rank 0's share is first
                    yield probe, position
                    break


def _probes(layers: nn.ModuleList) -> Iterator[_Probe]:
    """Projections' outputs are left out: ours may include an activation or a residual."""
    yield from (_EMBEDDINGS, _FINAL)
    for index, layer in enumerate(layers):
        yield _Probe(index)
        for path, module in layer.named_modules():
            if isinstance(module, RowLinear):
                yield _Probe(index, path, is_input=True)
            elif path and not (isinstance(module, ShardedLayer | Attention) or module._modules):
                yield _Probe(index, path)


def _watch(
    body: nn.Module, layers: nn.ModuleList, probe: _Probe, keep: Callable[[Tensor], None]
) -> Any:
    """Have `keep` called with a [tokens, width] copy. Return the hook, if the module exists."""
    try:
        module = body if probe.layer is None else layers[probe.layer].get_submodule(probe.path)
    except (AttributeError, IndexError):
        return None

    def see(value: Any) -> None:
        if not isinstance(value, Tensor):  # transformers' results lead with the hidden states
            is_reference = hasattr(body, "base_model_prefix")
            value = value[0] if is_reference and value else None
        if isinstance(value, Tensor) and value.ndim > 1:
            keep(value.detach().to("cpu", copy=True).flatten(end_dim=-2))

    if probe.is_input:
        return module.register_forward_pre_hook(lambda _, given: see(given[0] if given else None))
    return module.register_forward_hook(lambda _, given, result: see(result))
