"""Helpers for testing plugins: checks against transformers, tiny checkpoints, a scripted model."""

from corellm.testing._conformance import CheckResult, check_plugin
from corellm.testing.checkpoints import byte_tokenizer, tiny_checkpoint
from corellm.testing.reference import assert_matches, metric, reference_model
from corellm.testing.scripted import ScriptedModel, scripted_checkpoint

__all__ = [
    "CheckResult",
    "ScriptedModel",
    "assert_matches",
    "byte_tokenizer",
    "check_plugin",
    "metric",
    "reference_model",
    "scripted_checkpoint",
    "tiny_checkpoint",
]
