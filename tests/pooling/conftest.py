import random

import pytest
import torch
import transformers

from corellm.testing import byte_tokenizer, tiny_checkpoint


@pytest.fixture(scope="session")
def texts():
    draw = random.Random(0)
    words = "the a cat dog sat ran on under mat Paris naïve 東京 café , . ? 42".split()  # noqa: SIM905
    return [" ".join(draw.choices(words, k=count)) for count in (1, 40, 3, 3, 17, 9)]


@pytest.fixture(scope="session")
def with_head(tmp_path_factory):
    """Writes a tiny model as one of transformers' Auto classes has it, and returns both."""

    def make(model_type, auto, chats=False, **config):
        folder = tiny_checkpoint(tmp_path_factory.mktemp("base"), model_type, **config)
        torch.manual_seed(0)
        model = getattr(transformers, auto).from_pretrained(folder).eval()
        model.save_pretrained(folder := tmp_path_factory.mktemp("head"))
        tokenizer = byte_tokenizer()
        tokenizer.pad_token = "<s>"
        tokenizer.chat_template = tokenizer.chat_template if chats else None
        tokenizer.save_pretrained(folder)
        return folder, model

    return make
