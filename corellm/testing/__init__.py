"""Helpers for testing plugins: tiny checkpoints, a scripted model, and transformers' answers."""

from corellm.testing.checkpoints import byte_tokenizer, tiny_checkpoint
from corellm.testing.reference import assert_matches, metric, reference_model
from corellm.testing.scripted import ScriptedModel, scripted_checkpoint

__all__ = [
    "ScriptedModel",
    "assert_matches",
    "byte_tokenizer",
    "metric",
    "reference_model",
    "scripted_checkpoint",
    "tiny_checkpoint",
]
