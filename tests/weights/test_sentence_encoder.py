"""Every module of a sentence encoder, against NumPy, and through each format and back."""

import json
from dataclasses import replace

import jax
import numpy as np
import onnxruntime
import pytest
from scipy.spatial.distance import cdist
from scipy.special import erf

import kjbert
from kjbert import embed, export
from kjbert.config.settings import ModelSettings, TrainingSettings
from kjbert.data.packing import lay_out
from kjbert.data.tokenizers.prompted import PromptedTokenizer
from kjbert.errors import InputError
from kjbert.inference.predictor import Predictor
from kjbert.kernels.jax_ops import JaxOps
from kjbert.model.families import family_of
from kjbert.model.forward import ForwardPass
from kjbert.runtime.planning.plan import CorePlan
from kjbert.tasks import SingleLabel
from kjbert.tasks.sentence_encoder import POOLING_MODES, SIMILARITIES, Dense, SentenceEncoder
from kjbert.weights.export import write_format, write_own_format
from kjbert.weights.source import open_source
from tests.toys import toy_encoder

TEXTS = ["the film was good", "awful, red", "green " * 20]
DENSE = Dense(9, "gelu", False, True), Dense(9, residual=True), Dense(7, "identity")
WHOLE = {
    "poolings": POOLING_MODES,
    "dense": DENSE,
    "normalize": True,
    "truncate_dim": 5,
    "prompts": (("query", "is a: "), ("document", "the ")),
}


def tokenized(model, prompt=""):
    tokenizer = PromptedTokenizer(model.vocabulary, model.task, prompt)
    return tokenizer.encode([(text,) for text in TEXTS]).examples


def expected_outputs(model, examples, skipped):
    """`WHOLE` in NumPy, on the last layer's tokens."""
    tile, _ = lay_out(examples, np.arange(len(examples)))
    context = ForwardPass(model.architecture, JaxOps(), model.weights, tile.model_inputs(16))
    last = jax.jit(lambda: family_of(model.architecture).encode(context, context.all_tokens))()
    pooled, w = [], model.weights
    for tokens in np.split(np.asarray(last), examples.offsets[1:-1]):
        x, places = tokens[skipped:], np.arange(skipped, len(tokens)) + 1
        sums = x.mean(0), x.sum(0) / len(x) ** 0.5, np.average(x, 0, places)
        pooled.append(np.hstack([x[0], x.max(0), *sums, x[-1]]))
    h = pooled @ w["dense_0/kernel"]
    h = h * (1 + erf(h / 2**0.5)) / 2 + pooled @ w["dense_0_residual/kernel"]
    h = h + np.tanh(h @ w["dense_1/kernel"] + w["dense_1/bias"])
    return h @ w["dense_2/kernel"] + w["dense_2/bias"]


@pytest.mark.parametrize("include_prompt", [True, False])
def test_a_published_encoder_runs_every_module(tmp_path, include_prompt):
    model = toy_encoder(**WHOLE, include_prompt=include_prompt)
    write_format("huggingface", model, tmp_path / "model")
    (tmp_path / "model/kjbert.json").unlink()
    examples = tokenized(model, "is a: ")
    outputs = expected_outputs(model, examples, 0 if include_prompt else 4)
    xla = Predictor(model, CorePlan(1, 1, 1), settings=TrainingSettings(kernels="xla"))
    np.testing.assert_allclose(xla.logits(examples), outputs, atol=1e-4)

    loaded = kjbert.load(tmp_path / "model")
    vectors = loaded.embed(TEXTS, prompt="query")
    unit = outputs / np.linalg.norm(outputs, axis=1, keepdims=True)
    np.testing.assert_allclose(vectors, unit[:, :5], atol=1e-5)
    documents = loaded.embed(TEXTS, prompt="document")
    np.testing.assert_array_equal(documents, loaded.embed(TEXTS, prompt="the "))
    with pytest.raises(InputError, match="no prompt named 'qeury'"):
        loaded.embed(TEXTS, prompt="qeury")

    (tmp_path / "in.txt").write_text("\n".join(TEXTS))
    files = [f"--input={tmp_path}/in.txt", f"--output={tmp_path}/out.npy"]
    embed.main([f"--model={tmp_path}/model", "--prompt=query", *files])
    np.testing.assert_array_equal(np.load(tmp_path / "out.npy"), vectors)


def test_a_stored_encoder_is_read_back_whole_and_can_start_a_classifier(tmp_path):
    changes = {"poolings": POOLING_MODES[::-1], "default_prompt": "query", "similarity": "dot"}
    model = toy_encoder(**WHOLE | changes, lower_case=True)
    write_own_format(model, tmp_path)
    source = open_source(ModelSettings(initial_checkpoint=str(tmp_path)))
    assert source.is_sentence_encoder and source.embedding_task() == model.task
    np.testing.assert_equal(source.load(model.task, 1), model.weights)
    assert source.load(SingleLabel(("a", "b")), 1)["head/kernel"].shape == (16, 2)
    loaded = kjbert.load(tmp_path)
    np.testing.assert_array_equal(loaded.embed(TEXTS), loaded.embed(TEXTS, prompt="query"))


def test_exporting_a_published_encoder_keeps_it_an_encoder(tmp_path):
    write_format("huggingface", toy_encoder(**WHOLE), tmp_path / "model")
    (tmp_path / "model/kjbert.json").unlink()
    flags = f"--model={tmp_path}/model", f"--output_dir={tmp_path}/out"
    with pytest.raises(InputError, match="no onnx_int8 of a sentence encoder"):
        export.main([*flags, "--export_formats=onnx_int8"])
    assert not (tmp_path / "out/model").exists()
    export.main([*flags, "--export_formats=huggingface"])
    first, *copies = (
        kjbert.load(tmp_path / name).embed(TEXTS, prompt="query")
        for name in ("model", "out", "out/export/huggingface")
    )
    np.testing.assert_array_equal(copies, [first, first])


def test_onnx_gives_the_finished_vectors_and_other_exports_are_refused(tmp_path):
    model = toy_encoder(**WHOLE)
    write_format("onnx", model, tmp_path)
    examples = tokenized(model)
    mask = np.arange(16) < examples.lengths[:, None]
    ids = np.zeros(mask.shape, int)
    ids[mask] = examples.token_ids
    inputs = {"input_ids": ids, "attention_mask": mask.astype(int), "token_type_ids": 0 * ids}
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    expected = model.task.encoder.finish(expected_outputs(model, examples, 0))
    np.testing.assert_allclose(session.run(["sentence_embedding"], inputs)[0], expected, atol=1e-5)
    for name in ("saved_model", "onnx_int8"):
        with pytest.raises(InputError, match=f"no {name} of a sentence encoder"):
            write_format(name, model, tmp_path)
    with pytest.raises(InputError, match="where a prompt ends"):
        write_format("onnx", toy_encoder(**WHOLE, include_prompt=False), tmp_path)


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("2_Dense/config.json", {"out_features": 4}, "do not have the shapes"),
        ("2_Dense/config.json", {"activation_function": "my.Swish"}, "the activation my.Swish"),
        ("2_Dense/model.safetensors", None, "pickles are never loaded"),
        ("modules.json", {"type": "sentence_transformers.models.LSTM"}, "Pooling, LSTM"),
        ("modules.json", {"path": "../other"}, "no folder of the model"),
        ("config_sentence_transformers.json", {"default_prompt_name": "x"}, "no prompt has"),
    ],
)
def test_modules_that_cannot_run_are_refused_by_name(tmp_path, file, change, message):
    write_format("huggingface", toy_encoder(dense=[Dense(3)]), tmp_path)
    if change:
        content = json.loads((tmp_path / file).read_text())
        (content[-1] if file == "modules.json" else content).update(change)
        (tmp_path / file).write_text(json.dumps(content))
    else:
        (tmp_path / file).unlink()
    with pytest.raises(InputError, match=message):
        kjbert.load(tmp_path).embed(TEXTS)


@pytest.mark.parametrize("similarity", SIMILARITIES)
def test_exact_search_orders_by_the_models_similarity(similarity):
    queries, documents = np.split(np.random.default_rng(0).normal(size=(40, 6)), [7])
    metrics = {"dot": lambda a, b: -a @ b, "manhattan": "cityblock"}
    scores = (similarity == "cosine") - cdist(
        queries, documents, metrics.get(similarity, similarity)
    )
    encoder = replace(SentenceEncoder(), similarity=similarity)
    indices, best = encoder.nearest(queries, documents, 5)
    np.testing.assert_array_equal(indices, np.argsort(-scores)[:, :5])
    np.testing.assert_allclose(best, -np.sort(-scores)[:, :5], atol=1e-5)
    assert encoder.nearest(queries[:1], np.zeros((3, 6)), 5)[0].tolist() == [[0, 1, 2]]
