import dataclasses
import hashlib
import http.server
import json
import socket
import threading
import types

import huggingface_hub
import numpy as np
import pytest
from huggingface_hub import constants

import kjbert
from kjbert.bundling.inputs import InputPacker
from kjbert.config.parse import parse_train
from kjbert.config.settings import ModelSettings
from kjbert.errors import InputError
from kjbert.weights.export import write_format
from kjbert.weights.hubs import fetch
from kjbert.weights.preset import write_preset
from kjbert.weights.source import open_source
from tests.commands import metrics, train_here
from tests.weights.reference import toy_model
from tests.weights.test_published import publish


def point_at(monkeypatch, port):
    endpoint = f"http://127.0.0.1:{port}"
    template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    """A hub on loopback that serves one folder as toys/bert, and an empty cache."""
    folder, requests = tmp_path / "served", []
    served = types.SimpleNamespace(folder=folder, requests=requests, explains=True, head="a" * 40)

    def commit(path):
        """The tag v1 stays at the first commit, and main is at `head`."""
        return "a" * 40 if "/v1" in path or "a" * 40 in path else served.head

    def answer(path):
        """None for what is not there."""
        if path.startswith("/api/models/toys/bert/tree/"):
            files = [file for file in folder.rglob("*") if file.is_file()]
            entries = [
                {
                    "type": "file",
                    "path": str(f.relative_to(folder)),
                    "size": f.stat().st_size,
                    "oid": hashlib.sha1(f.read_bytes()).hexdigest(),
                }
                for f in files
            ]
            return json.dumps(entries).encode()
        if path.startswith("/api/models/toys/bert"):
            return json.dumps({"id": "toys/bert", "sha": commit(path)}).encode()
        file = folder / path.split("/", 5)[-1]
        return file.read_bytes() if path.startswith("/toys/bert/") and file.is_file() else None

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            known = self.path.startswith("/toys/bert/resolve/")
            body = answer(self.path)
            found, body = body is not None, body or b""
            self.send_response(200 if found else 404)
            if not found and served.explains:
                self.send_header("X-Error-Code", "EntryNotFound" if known else "RepoNotFound")
            self.send_header("X-Repo-Commit", commit(self.path))
            self.send_header("ETag", hashlib.sha256(body).hexdigest())
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        point_at(monkeypatch, server.server_port)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield served
        server.shutdown()


@pytest.mark.parametrize("kind", ["huggingface", "preset"])
def test_a_name_is_downloaded_once(hub, kind):
    model = toy_model()
    if kind == "preset":
        write_preset(model, hub.folder)
    else:
        write_format(kind, model, hub.folder)
    for name in ("toys/bert", "hf://toys/bert"):
        hub.requests.clear()
        source = open_source(ModelSettings(name))
        assert (source.kind, source.task, source.vocabulary) == (kind, model.task, model.vocabulary)
        np.testing.assert_equal(source.load(None, 0), model.weights)
        assert bool(hub.requests) == (name == "toys/bert")


def test_a_model_in_shards_and_without_a_vocabulary_is_downloaded_once(hub):
    model = dataclasses.replace(toy_model(), vocabulary=None)
    write_format("huggingface", model, hub.folder)
    (hub.folder / "model.safetensors").rename(hub.folder / "part.safetensors")
    index = {"weight_map": {"classifier.bias": "part.safetensors"}}
    (hub.folder / "model.safetensors.index.json").write_text(json.dumps(index))
    for first in (True, False):
        hub.requests.clear()
        source = open_source(ModelSettings("toys/bert"))
        np.testing.assert_equal(source.load(None, 0), model.weights)
        assert bool(hub.requests) == first


TEXTS = ["a good film", "bad"]


def write_encoder(folder, is_sentence_encoder=True):
    """Write a model without a head. A sentence encoder's vectors differ from the plain ones."""
    publish(toy_model(), folder, architectures=["BertModel"])
    files = {
        "modules.json": [{"type": name} for name in ("Transformer", "Pooling", "Normalize")],
        "1_Pooling/config.json": {"pooling_mode_cls_token": True},
        "sentence_bert_config.json": {"max_seq_length": 5},
    }
    for name, content in files.items() if is_sentence_encoder else ():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))


def fill_cache_as_transformers_does(hub):
    for file in ("config.json", "model.safetensors", "tokenizer_config.json", "vocab.txt"):
        huggingface_hub.hf_hub_download("toys/bert", file)
    hub.requests.clear()


@pytest.mark.parametrize("is_sentence_encoder", [True, False])
@pytest.mark.parametrize("by_kjbert", [True, False])
def test_only_the_first_embedding_makes_requests(hub, is_sentence_encoder, by_kjbert):
    write_encoder(hub.folder, is_sentence_encoder)
    hub.explains = False
    if by_kjbert:
        open_source(ModelSettings("toys/bert"))
        hub.requests.clear()
    else:
        fill_cache_as_transformers_does(hub)
    expected = kjbert.load(hub.folder).embed(TEXTS)
    for asks in (not by_kjbert, False):
        np.testing.assert_array_equal(kjbert.load("toys/bert").embed(TEXTS), expected)
        assert bool(hub.requests) == asks
        hub.requests.clear()


@pytest.mark.parametrize(
    "file", ["modules.json", "sentence_bert_config.json", "tokenizer_config.json", None]
)
def test_an_incomplete_cache_offline_gives_no_vectors(hub, monkeypatch, file):
    write_encoder(hub.folder)
    if file:
        (fetch("toys/bert") / file).unlink()
    else:
        fill_cache_as_transformers_does(hub)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match=f"lacks {file or 'modules.json'}.*with a network"):
        kjbert.load("toys/bert")
    if not file:  # which is enough to train from
        assert open_source(ModelSettings("toys/bert")).vocabulary == toy_model().vocabulary


def test_a_bundle_has_all_that_decides_the_vectors(hub, tmp_path):
    write_encoder(hub.folder)
    fill_cache_as_transformers_does(hub)
    flags = ["--initial_checkpoint=toys/bert", "--mode=export_only", "--job-dir=unused"]
    InputPacker(tmp_path / "bundle").add(parse_train(flags))
    packed = tmp_path / "bundle/models/bert"
    expected = kjbert.load(hub.folder).embed(TEXTS)
    np.testing.assert_array_equal(kjbert.load(packed).embed(TEXTS), expected)
    (packed / "modules.json").unlink()
    with pytest.raises(InputError, match=r"without its modules\.json"):
        kjbert.load(packed)


def test_a_mirror_may_answer_a_plain_404_for_files_that_a_model_does_without(hub):
    model, hub.explains = toy_model(), False
    write_format("huggingface", model, hub.folder)
    (hub.folder / "tokenizer_config.json").unlink()
    np.testing.assert_equal(open_source(ModelSettings("toys/bert")).load(None, 0), model.weights)
    with pytest.raises(InputError, match="no such model"):
        open_source(ModelSettings("toys/ernie"))


@pytest.mark.parametrize(
    ("file", "message"),
    [("pytorch_model.bin", "pickles"), ("tf_model.h5", "from_tf"), ("saved_model.pb", "serving")],
)
def test_other_weights_are_named_and_not_even_downloaded(hub, file, message):
    write_format("huggingface", toy_model(), hub.folder)
    (hub.folder / "model.safetensors").rename(hub.folder / file)
    for name in ("toys/bert", str(hub.folder)):
        with pytest.raises(InputError, match=message):
            open_source(ModelSettings(name))
    assert not [path for path in hub.requests if path.endswith(file)]
    (hub.folder / "config.json").unlink()
    with pytest.raises(InputError, match=message):
        open_source(ModelSettings(str(hub.folder)))


def test_another_kind_of_model_is_refused_before_its_weights(hub):
    write_format("huggingface", toy_model(), hub.folder)
    (hub.folder / "config.json").write_text('{"model_type": "deberta"}')
    with pytest.raises(InputError, match=r"'deberta'.*BERT, DistilBERT"):
        open_source(ModelSettings("toys/bert"))
    assert all(path.endswith("/config.json") for path in hub.requests)


def test_a_revision_stays_what_it_was(hub):
    first, second = toy_model(), toy_model(num_hidden_layers=1)
    for model, name, head in ((first, "toys/bert@v1", "a"), (second, "toys/bert", "b")):
        write_format("huggingface", model, hub.folder)
        hub.head = "b" * 40
        assert open_source(ModelSettings(name)).pinned == f"toys/bert@{head * 40}"
    hub.requests.clear()
    for name in ("toys/bert@v1", f"hf://toys/bert@{'a' * 40}"):
        np.testing.assert_equal(open_source(ModelSettings(name)).load(None, 0), first.weights)
    assert not hub.requests


def test_a_job_records_the_commit_and_knows_itself_by_either_name(hub, toy, tmp_path, caplog):
    write_format("huggingface", toy_model(), hub.folder)
    job = train_here(tmp_path / "job", *toy[1:], "--max_steps=1", "--initial_checkpoint=toys/bert")
    pinned = f"toys/bert@{hub.head}"
    assert json.loads((job / "job.json").read_text())["pinned"] == pinned
    assert metrics(job)["model"].startswith(f"{pinned} (")
    assert f"--initial_checkpoint={pinned}\n" in (job / "run.flags").read_text()
    with caplog.at_level("INFO", "kjbert"):
        train_here(job, f"--flagfile={job / 'run.flags'}")
        train_here(job, f"--flagfile={job / 'run.flags'}", "--mode=eval")
    assert "has finished already" in caplog.text
    assert "the job's own model" in caplog.text


def test_an_unknown_name_costs_one_request_and_a_wrong_path_none(hub):
    for path in ("./toys/bert", "runs/rte/model", "bert_model.ckpt", "uncased/model.ckpt-343"):
        with pytest.raises(InputError, match="does not exist"):
            open_source(ModelSettings(path))
    assert not hub.requests
    with pytest.raises(InputError, match="no such model"):
        open_source(ModelSettings("toys/ernie"))
    assert len(hub.requests) == 1


def test_without_a_network_the_message_says_how_to_work_offline(monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        point_at(monkeypatch, closed.getsockname()[1])
        with pytest.raises(InputError, match="To work offline"):
            open_source(ModelSettings("toys/bert"))
