"""With every plugin's folder gone but one model's, a server runs, and ignores no request field."""

import os
from importlib.metadata import entry_points

import pytest
import torch

SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}
TOOL = {"type": "function", "function": {"name": "f", "parameters": SCHEMA}}
PICTURE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


@pytest.fixture(scope="module")
def server(launch, tiny, tmp_path_factory):
    gone = [point.value for point in entry_points(group="corellm") if point.name != "qwen3"]
    site = tmp_path_factory.mktemp("site")  # Python refuses to import a module that is None.
    (site / "sitecustomize.py").write_text(f"import sys\nsys.modules |= dict.fromkeys({gone})\n")
    env = os.environ | {"PYTHONPATH": str(site)}
    with launch(tiny, "--device", "cpu", "--served-model-name", "m", env=env) as server:
        assert "Plugin 'guided' failed: ModuleNotFoundError" in server.log.read_text()
        yield server


def test_it_generates(server, tiny_reference):
    prompt = [5, 6, 7]
    body = {"prompt": prompt, "max_tokens": 6, "temperature": 0, "return_token_ids": True}
    tokens = server.send("/v1/completions", body).data["choices"][0]["token_ids"]
    logits = tiny_reference(torch.tensor([prompt + tokens])).logits[0]
    assert tokens == logits[2:-1].argmax(-1).tolist()
    assert server.send("/metrics").status == 200


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"response_format": {"type": "json_object"}}, "guided"),
        ({"structured_outputs": {"json": SCHEMA}}, "structured_outputs"),
        ({"guided_regex": "a+"}, "guided"),
        ({"tools": [TOOL], "tool_choice": "required"}, "plugin 'parsers'"),
        ({"tools": [TOOL]}, "plugin 'parsers'"),
        ({"messages": [{"role": "user", "content": [PICTURE]}]}, "only text"),
    ],
)
def test_what_needs_a_plugin_is_refused(server, fields, named):
    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
    assert server.send("/v1/chat/completions", chat).status == 200
    response = server.send("/v1/chat/completions", chat | fields)
    assert response.status == 400 and named in response.data["error"]["message"]
