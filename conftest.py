"""Fixtures for corellm's tests and its plugins' alike."""

import os

import pytest
import torch

if not torch.cuda.is_available():  # before anything imports Triton
    os.environ["TRITON_INTERPRET"] = "1"

import transformers

from corellm.testing import reference_model, tiny_checkpoint

transformers.utils.logging.disable_progress_bar()


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(scope="session")
def smollm():
    """A real model. The first use downloads 270 MB."""
    return "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A tiny Qwen3. Tests that change it work on a copy."""
    return tiny_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_reference(tiny):
    return reference_model(tiny)
