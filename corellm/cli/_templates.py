"""The files of a new plugin. They are strings, as the wheel holds only Python modules."""

_PYPROJECT = """\
[build-system]
requires = ["setuptools>=77"]
build-backend = "setuptools.build_meta"

[project]
name = "$distribution"
version = "0.1.0"
description = "$architecture for corellm"
readme = "README.md"
requires-python = ">=3.11"
# Do not list corellm here: on PyPI that name is an unrelated package. Install corellm first.
dependencies = []

[project.entry-points.corellm]
$name = "$package"

[tool.setuptools]
packages = ["$package"]

[tool.pytest.ini_options]
pythonpath = ["."]
"""

_README = """\
# $distribution

A corellm plugin for `$architecture`. In an environment that has corellm:

```sh
pip install -e .
corellm plugins check $name    # or: pip install pytest && pytest
```

The model starts out as a Llama under another name. To make it yours:

1. In `$package/__init__.py`, register the name that your checkpoint's `config.json` lists
   under `architectures`.
2. In `$package/model.py`, delete `reference_class` if transformers has that architecture.
3. Run the check, change the layer that it names, and repeat until it passes.
"""

_REGISTRATION = '''\
"""Registers the model. This loads with every engine and with --help, so it imports no torch."""

from collections.abc import Callable

from corellm.plugins import hookimpl

REQUIRES_CONTRACT = $contract


@hookimpl
def corellm_register_models(register: Callable[[str, str], None]) -> None:
    register("$architecture", "$package.model:$architecture")
'''

_MODEL = '''\
"""The model. Its modules have the names that the checkpoint's tensors have."""

from typing import Any

from torch import Tensor, nn

from corellm.layers import (
    Batch,
    CausalLM,
    Decoder,
    GatedMLP,
    LayerContext,
    RMSNorm,
    Rotary,
    SelfAttention,
)


class Layer(nn.Module):
    def __init__(self, context: LayerContext, config: Any, rotary: Rotary) -> None:
        super().__init__()
        hidden, eps, bias = config.hidden_size, config.rms_norm_eps, config.attention_bias
        self.input_layernorm = RMSNorm(context, hidden, eps)
        self.self_attn = SelfAttention(context, config, rotary, qkv_bias=bias, output_bias=bias)
        self.post_attention_layernorm = RMSNorm(context, hidden, eps)
        self.mlp = GatedMLP(context, config, bias=config.mlp_bias)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        """`x` is [tokens, hidden]: the tokens of many requests, one request after another."""
        x = self.self_attn(x, batch, norm=self.input_layernorm, residual=x)
        return self.mlp(x, norm=self.post_attention_layernorm, residual=x)


class $architecture(CausalLM):
    # What `corellm plugins check` compares this with. Without this line, it is transformers' class
    # of the name that the model is registered under.
    reference_class = "transformers:LlamaForCausalLM"

    def __init__(self, context: LayerContext, config: Any) -> None:
        def layer(index: int, rotary: Rotary) -> Layer:
            return Layer(context, config, rotary)

        super().__init__(context, config, Decoder(context, config, layer))
'''

_TEST = """\
import $package
from corellm.testing import check_plugin


def test_matches_transformers():
    check_plugin($package)  # raises an AssertionError that names the layer at fault
"""

FILES = {
    "pyproject.toml": _PYPROJECT,
    "README.md": _README,
    "$package/__init__.py": _REGISTRATION,
    "$package/model.py": _MODEL,
    "tests/test_$package.py": _TEST,
}
