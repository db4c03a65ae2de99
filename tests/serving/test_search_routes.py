"""A sentence encoder and a reranker behind the real server, with the real clients, on loopback."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
from huggingface_hub import InferenceClient

import kjbert
from kjbert import serve
from kjbert.errors import InputError
from kjbert.tasks.sentence_encoder import Dense, unit_length
from kjbert.weights.export import write_own_format
from tests.serving.test_command import TOKEN, call, metric, started
from tests.toys import toy_encoder, toy_reranker

TEXTS = ["the film was good", "awful, red", "blue " * 9 + "green " * 14]  # The last is cut.
ENCODER = {"dense": [Dense(8)], "include_prompt": False, "prompts": [("query", "is: ")]}


def serving(folder, model, *flags):
    write_own_format(model, folder)
    flags = f"--model={folder}", "--port=0", "--max_instances=300", *flags
    with started("-m", "kjbert.serve", *flags, KJBERT_SERVE_TOKEN=TOKEN) as server:
        server.folder, server.model = folder, kjbert.load(folder)
        server.url = f"http://127.0.0.1:{server.port}"
        yield server


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoder")
    yield from serving(folder, toy_encoder(**ENCODER), "--document_prompt=the ")


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    yield from serving(tmp_path_factory.mktemp("reranker"), toy_reranker())


def post(server, path, **body):
    return call(server, path, json.dumps(body))


def same(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_the_openai_client(encoder):
    raw, url = encoder.model.embed(TEXTS), f"{encoder.url}/v1"
    with openai.OpenAI(base_url=url, api_key=TOKEN) as client:
        answer = client.embeddings.create(model="any", input=TEXTS)  # in base64
        same([item.embedding for item in answer.data], unit_length(raw))
        assert [item.index for item in answer.data] == [0, 1, 2]
        assert (answer.model, answer.usage.prompt_tokens) == ("any", 6 + 5 + 16)
        options = {"encoding_format": "float", "dimensions": 3}
        answer = client.embeddings.create(model="any", input=TEXTS[0], **options)
        same(answer.data[0].embedding, unit_length(raw[0, :3]))
        with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length") as refusal:
            client.embeddings.create(model="any", input=[[1, 2]])
        assert refusal.value.type == "invalid_request_error"
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="wrong").embeddings.create(model="any", input="a")


@pytest.mark.parametrize("path", ["", "/embed"])
def test_the_inference_client(encoder, path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)  # It has only this URL.
    client, embed = InferenceClient(encoder.url + path, token=TOKEN), encoder.model.embed
    unit = embed(TEXTS, normalize=True)
    same(client.feature_extraction(TEXTS), unit)
    for name, prefix in (("query", "is: "), ("document", "the ")):
        found = client.feature_extraction(TEXTS[0], normalize=False, prompt_name=name)
        same(found, embed(TEXTS[:1], prompt=prefix))
    found = client.feature_extraction(TEXTS[2], truncation_direction="left", dimensions=4)
    same(found, unit_length(embed(["green " * 14])[:, :4]))
    same(client.sentence_similarity(TEXTS[0], TEXTS[1:]), unit[1:] @ unit[0])


def test_requests_with_other_options_share_batches_and_large_ones_are_divided(encoder):
    def ask(number):
        texts, prompt = TEXTS * (100 if number < 2 else 1), [None, "query"][number % 2]
        status, vectors = post(encoder, "/embed", inputs=texts, prompt_name=prompt, normalize=False)
        assert status == 200
        np.testing.assert_array_equal(vectors, encoder.model.embed(texts, prompt=prompt))

    before = metric(encoder, "kjbert_requests_total", status="200")
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(ask, range(24)))
    assert metric(encoder, "kjbert_requests_total", status="200") == before + 24


def test_predict_gives_an_encoders_records(encoder):
    _, answer = post(encoder, "/predict", instances=[{"id": 7, "text": TEXTS[0]}, TEXTS[2]])
    first, last = encoder.model.embed(TEXTS[::2]).tolist()
    expected = [{"id": 7, "embedding": first}, {"embedding": last, "truncated": True}]
    assert answer == {"predictions": expected}


def test_a_reranker_gives_the_best_text_first(reranker):
    lines = reranker.model.predict([("red", text) for text in TEXTS])
    ranked = sorted(((line["score"], i) for i, line in enumerate(lines)), reverse=True)
    expected = [{"index": i, "score": pytest.approx(score)} for score, i in ranked]
    assert post(reranker, "/rerank", query="red", texts=TEXTS) == (200, expected)
    _, raw = post(reranker, "/rerank", query="red", texts=TEXTS, raw_scores=True, return_text=True)
    assert [(pytest.approx(1 / (1 + np.exp(-each["score"]))), each["text"]) for each in raw] == [
        (score, TEXTS[i]) for score, i in ranked
    ]
    best = {"index": ranked[0][1], "relevance_score": pytest.approx(ranked[0][0])}
    _, answer = post(reranker, "/v1/rerank", model="any", query="red", documents=TEXTS, top_n=1)
    assert answer == {"results": [best]}
    assert post(reranker, "/predict", instances=[["red", TEXTS[0]]])[1]["predictions"] == lines[:1]


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("/embed", {"input": "a"}, 400, "an object such as"),
        ("/embed", {"inputs": []}, 400, "one or more strings"),
        ("/embed", {"inputs": ["a", 1]}, 400, "Item 1 of inputs"),
        ("/embed", {"inputs": "a", "dimensions": 9}, 400, "from 1 to 8"),
        ("/embed", {"inputs": "a", "prompt_name": "other: "}, 400, "one of 'query'"),
        ("/embed", {"inputs": "a", "normalise": True}, 400, "no use for 'normalise'"),
        ("/embed", {"inputs": TEXTS, "truncate": False}, 400, "Text 2 does not fit"),
        ("/embed", {"inputs": ["a"] * 301}, 413, "--max_instances"),
        ("/rerank", {"query": ["a"], "texts": ["a"]}, 400, "must be a string"),
        ("/rerank", {"query": "a" * 10**4, "texts": ["a"] * 300}, 413, "once for each text"),
    ],
)
def test_a_bad_request_gets_its_cause(encoder, reranker, path, body, status, message):
    found, answer = post(encoder if path == "/embed" else reranker, path, **body)
    assert (found, answer["error_type"]) == (status, "Validation") and message in answer["error"]


def test_every_described_route_has_an_example_that_works_and_needs_the_token(encoder, reranker):
    routes = {"/embed", "/similarity", "/v1/embeddings"}, {"/rerank", "/v1/rerank"}
    for server, own in zip((encoder, reranker), routes, strict=True):
        paths = call(server, "/openapi.json")[1]["paths"]
        assert paths.keys() == own | {"/predict", "/health", "/metrics"}
        for path in own | {"/predict"}:
            operation = paths[path]["post"]
            sent, got = (
                part["content"]["application/json"]["example"]
                for part in (operation["requestBody"], operation["responses"]["200"])
            )
            assert post(server, path, **sent) == (200, got)
            assert call(server, path, json.dumps(sent), token=None)[0] == 401


def test_flags_of_another_kind_of_model_are_refused(encoder, reranker):
    for server, flag in ((encoder, "--top_k=2"), (reranker, "--prompt=query")):
        with pytest.raises(InputError, match="sentence encoder"):
            serve.main([f"--model={server.folder}", "--port=0", flag])
