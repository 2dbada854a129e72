"""Forced tokens run as drafts, and change no output."""

import pytest
import transformers

from corellm import LLM, SamplingParams
from corellm.testing import metric
from corellm_guided._foresight import Foresight
from corellm_guided._spelling import usual_tokens
from corellm_guided._vocabulary import Vocabulary

SCHEMA = {
    "type": "object",
    "properties": {
        "shipping_address": {"type": "string", "maxLength": 4},
        "payment_status": {"enum": ["outstanding", "paid_in_full"]},
    },
    "required": ["shipping_address", "payment_status"],
    "additionalProperties": False,
}
CONSTRAINTS = [
    None,
    {"json": SCHEMA, "whitespace_pattern": " ?"},
    {"json": SCHEMA, "disable_any_whitespace": True, "backend": "xgrammar"},
    {"regex": r"(call me on \d{3}\. ){3}"},
    {"choice": ["the first one", "the second one"]},
]


def tokens_of(llm):
    requests = [
        SamplingParams(n=2, seed=seed, max_tokens=70, guided_decoding=constraint)
        for seed, constraint in enumerate(CONSTRAINTS)
    ]
    results = llm.generate(["Some prompt"] * len(requests), requests, use_tqdm=False)
    return [(one.token_ids, one.finish_reason) for result in results for one in result.outputs]


@pytest.fixture(scope="module")
def undrafted(random_llm):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Foresight, "foresee", lambda *_: ())
        return tokens_of(random_llm)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("crowded", [False, True])
def test_drafts_change_no_token(tiny, undrafted, overlap, crowded):
    options = {
        "speculative_config": {"method": "ngram", "num_speculative_tokens": 3},
        "block_size": 16,
        "num_gpu_blocks_override": 16,
    }
    with LLM(
        str(tiny), device="cpu", async_scheduling=overlap, **options if crowded else {}
    ) as llm:
        assert tokens_of(llm) == undrafted
        assert metric(llm, "foreseen_tokens_accepted") > 50
        assert (metric(llm, "num_preemptions") > 0) == crowded


def drafts_for(speaker, *args, **guided):
    before = metric(speaker.llm, "foreseen_tokens")
    output = speaker.wants(*args, **guided)
    assert output.text == args[0]
    return metric(speaker.llm, "foreseen_tokens") - before


def test_requests_with_state_of_their_own_get_no_drafts(speaker):
    text = '{"shipping_address":"a","payment_status":"outstanding"}'
    own = {"logits_processors": [lambda tokens, logits: logits]}
    assert drafts_for(speaker, text, json=SCHEMA) > 20
    assert drafts_for(speaker, text, own, json=SCHEMA) == 0
    assert drafts_for(speaker, text, json=SCHEMA, close_on_length=True) == 0


def test_drafts_stop_while_they_are_wrong_and_then_return(make_speaker):
    speaker, regex = make_speaker(["aa"]), "a{120}"
    speaker.model.script = lambda token, position: {ord("a"): 9}  # never the whole word
    assert speaker.run({"max_tokens": 250}, regex=regex).text == "a" * 120
    assert 0 < metric(speaker.llm, "foreseen_tokens") < 100  # of 7 in each of 120 steps
    assert sum(drafts_for(speaker, "aa" * 150, regex="a{300}") for _ in range(3)) > 30


def test_text_is_spelt_as_the_tokenizer_would(smollm):
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm)
    texts = tokenizer.backend_tokenizer.decode_batch([[token] for token in range(len(tokenizer))])
    vocabulary = Vocabulary([text.encode() for text in texts])

    def spelt(last, text):
        tokens = usual_tokens(tokenizer, vocabulary, texts.index(last), text)
        return [texts[token] for token in tokens]

    assert spelt(' "', b'payment_status": ') == ["payment", "_", "status", '":']
    assert spelt("pay", b"ment_for") == ["ment", "_"]  # "for" may become "form"
    assert spelt(' "', "é".encode()[1:]) == []
