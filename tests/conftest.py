import json
import random
import shutil

import pytest

from corellm import LLM
from corellm.testing import ScriptedModel, scripted_checkpoint


@pytest.fixture(scope="session")
def random_prompts():
    def make(*lengths, seed=0, vocab=256):
        draw = random.Random(seed)
        return [[draw.randrange(vocab) for _ in range(length)] for length in lengths]

    return make


@pytest.fixture
def cpu_llm(tiny):
    """Builds float32 engines on the CPU, for the tiny Qwen3 by default, and closes them."""
    made = []

    def make(model=tiny, **options):
        made.append(LLM(model, **{"device": "cpu", "dtype": "float32"} | options))
        return made[-1]

    yield make
    for llm in made:
        llm.close()


@pytest.fixture(scope="session")
def shared_llm(tiny):
    """For tests that leave an engine as they found it."""
    with LLM(tiny, device="cpu", max_model_len=128) as llm:
        yield llm


@pytest.fixture(scope="session")
def scripted_folder(tmp_path_factory):
    """Its words are the ids from 258 on."""
    return scripted_checkpoint(tmp_path_factory.mktemp("scripted"), ["xE", "Dy"])


@pytest.fixture
def scripted(cpu_llm, scripted_folder):
    """Builds an engine on a scripted model, and returns both."""

    def make(folder=scripted_folder, plugins=(), **options):
        model = ScriptedModel()
        return cpu_llm(folder, plugins=[model, *plugins], **options), model

    return make


@pytest.fixture
def edited(tiny, tmp_path_factory):
    """Copies a checkpoint, and changes one of its JSON files. `...` removes a key."""

    def make(source=tiny, file="config.json", **changes):
        folder = shutil.copytree(source, tmp_path_factory.mktemp("edited"), dirs_exist_ok=True)
        path = folder / file
        settings = (json.loads(path.read_text()) if path.exists() else {}) | changes
        path.write_text(json.dumps({k: v for k, v in settings.items() if v is not ...}))
        return folder

    return make
