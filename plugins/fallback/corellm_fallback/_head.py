"""What a ...ForCausalLM does after its body: the head, and any scaling or capping around it."""

import copy
from typing import Any

from torch import Tensor, nn

from corellm_fallback._screening import Refusal


def find_parts(model: Any) -> tuple[str, str]:
    """The names of the body and of the head."""
    children, body = dict(model.named_children()), model.base_model_prefix
    others = sorted(children.keys() - {body})
    head = model.get_output_embeddings()
    if body not in children or [children[name] for name in others] != [head]:
        raise Refusal(f"it is made of {', '.join(children)}, not of a decoder and one linear head")
    if type(head) is not nn.Linear or model._parameters or model._buffers:
        raise Refusal("its head is more than one linear layer")
    return body, others[0]


class _Finished:
    """Stands in for a body that has run already."""

    def __init__(self, output: Any) -> None:
        self._output = output

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._output

    decoder = __call__  # some wrappers reach one level down


class Head:
    """Runs the wrapper's own `forward`, on a body that only hands back given hidden states.

    It holds no weights, so that a pooling engine can drop the head.
    """

    def __init__(self, model: Any, output_type: type) -> None:
        self._names, self._output_type = find_parts(model), output_type
        self._wrapper = copy.copy(model)
        self._wrapper._modules = {}

    def __call__(self, hidden: Tensor, linear: nn.Module) -> Tensor:
        """[rows, hidden] to [rows, vocab_size]."""
        output = self._output_type(last_hidden_state=hidden[None])
        wrapper, (body, head) = copy.copy(self._wrapper), self._names
        wrapper._modules = {body: _Finished(output), head: linear}
        return wrapper.forward(inputs_embeds=hidden[None], use_cache=False).logits[0]
