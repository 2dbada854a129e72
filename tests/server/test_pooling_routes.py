"""The routes of pooling models, on real weights."""

import numpy as np
import openai
import pytest
from sentence_transformers import CrossEncoder, SentenceTransformer

from corellm import AsyncLLM, EngineArgs

MINI, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = ["Bananas are yellow.", "Paris is the capital of France.", "Berlin is in Germany."]
QUERY = "What is the capital of France?"


def test_embeddings(serve):
    expected = SentenceTransformer(MINI, device="cpu").encode(TEXTS)
    with AsyncLLM(EngineArgs(MINI, device="cpu", max_num_seqs=2)) as llm:
        server = serve(llm)
        create, ids = server.client.embeddings.create, llm.tokenizer(TEXTS)["input_ids"]
        for given, form in [(TEXTS, openai.omit), (TEXTS, "float"), (ids, "float")]:
            answer = create(model="m", input=given, encoding_format=form)  # base64 by default
            np.testing.assert_allclose([e.embedding for e in answer.data], expected, atol=1e-5)
            assert answer.usage.prompt_tokens == sum(map(len, ids))
        pooled = server.send("/pooling", {"input": TEXTS}).data["data"]
        np.testing.assert_allclose([entry["data"] for entry in pooled], expected, atol=1e-5)
        assert len(create(model="m", input="a", dimensions=8).data[0].embedding) == 8

        with pytest.raises(openai.BadRequestError, match="Input 1: .*truncate_prompt_tokens"):
            create(model="m", input=["a", "word " * 300])
        cut = create(model="m", input="word " * 300, extra_body={"truncate_prompt_tokens": -1})
        assert cut.usage.prompt_tokens == 256
        for stream in (False, True):
            with pytest.raises(openai.BadRequestError, match="cannot generate"):
                server.client.completions.create(model="m", prompt="a", stream=stream)
        with pytest.raises(openai.BadRequestError, match="cannot generate"):
            server.client.chat.completions.create(
                model="m", messages=[{"role": "user", "content": "a"}]
            )
        with pytest.raises(openai.NotFoundError):
            create(model="other", input="a")
        for body in [{"input": []}, {"input": [[]]}, {"input": "a", "dimensions": 0}, {}]:
            assert server.send("/v1/embeddings", body).status == 400


def test_scores_reranking_and_classes(serve):
    reference = CrossEncoder(RERANKER, device="cpu")
    expected = reference.predict([(QUERY, text) for text in TEXTS])
    with AsyncLLM(EngineArgs(RERANKER, device="cpu")) as llm:
        server = serve(llm)
        for body in [{"text_1": QUERY, "text_2": TEXTS}, {"queries": QUERY, "documents": TEXTS}]:
            scores = [entry["score"] for entry in server.send("/score", body).data["data"]]
            np.testing.assert_allclose(scores, expected, atol=1e-4)
        assert server.send("/score", {"text_1": QUERY}).status == 400

        body = {"query": QUERY, "documents": TEXTS, "top_n": 2}
        best, second = server.send("/v1/rerank", body).data["results"]
        assert (best["index"], best["document"]["text"], second["index"]) == (1, TEXTS[1], 2)
        assert best["relevance_score"] == pytest.approx(expected[1], abs=1e-4)

        (entry,) = server.send("/classify", {"input": TEXTS[0]}).data["data"]
        logits = reference.model(**llm.tokenizer(TEXTS[0], return_tensors="pt")).logits
        assert entry["probs"] == pytest.approx(logits[0].tolist(), abs=1e-4)
        assert (entry["label"], entry["num_classes"]) == ("LABEL_0", 1)


def test_a_generator_refuses_them(serve):
    with pytest.raises(openai.BadRequestError, match="--runner pooling"):
        serve().client.embeddings.create(model="m", input="a")
