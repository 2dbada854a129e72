"""Registers BERT, as an embedder and as a classifier of texts, pairs or tokens."""

from collections.abc import Callable

from corellm.plugins import hookimpl


@hookimpl
def corellm_register_models(register: Callable[[str, str], None]) -> None:
    register("BertModel", "corellm_bert.model:BertModel")
    register("BertForMaskedLM", "corellm_bert.model:BertModel")
    register("BertForSequenceClassification", "corellm_bert.model:BertForSequenceClassification")
    register("BertForTokenClassification", "corellm_bert.model:BertForTokenClassification")
