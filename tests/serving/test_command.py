"""The real server, on loopback."""

import http.client
import json
import re
import shlex
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import numpy as np
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

import kjbert
from kjbert import predict, serve
from kjbert.benchmark.suites import serving as serve_load
from kjbert.config.settings import TrainingSettings
from kjbert.errors import InputError
from kjbert.inference.predictor import Predictor
from kjbert.model.spec import TrainedModel
from kjbert.runtime.planning.plan import CorePlan
from kjbert.tasks import QuestionAnswering, SingleLabel
from kjbert.weights.preset import write_preset
from tests.commands import ROOT, environment, toy_rows, write_toy_model
from tests.toys import random_weights, toy_architecture, toy_vocabulary

TOKEN = "s3cret"
ROUTE = "/v1/models/m/versions/v"
TEXTS = [text for text, _ in toy_rows(300)]


@contextmanager
def started(*arguments, **variables):
    command, variables = [sys.executable, *arguments], environment(**variables)
    with subprocess.Popen(command, env=variables, stderr=subprocess.PIPE, text=True) as process:
        try:
            said = next(line for line in process.stderr if line.startswith(("Serving", "error")))
            process.port = int(re.match(r"Serving at http://127\.0\.0\.1:(\d+)/", said)[1])
            yield process
        finally:
            process.kill()


@pytest.fixture(scope="module")
def server(model):
    """Configured as AI Platform configures a container."""
    with started(
        *("-m", "kjbert.serve", "--max_request_bytes=100000"),
        AIP_STORAGE_URI=str(model),
        AIP_HTTP_PORT="0",
        AIP_HEALTH_ROUTE=ROUTE,
        AIP_PREDICT_ROUTE=f"{ROUTE}:predict",
        KJBERT_SERVE_TOKEN=TOKEN,
    ) as process:
        yield process


@pytest.fixture(scope="module")
def lines(model, tmp_path_factory):
    """What `predict` writes for TEXTS."""
    folder = tmp_path_factory.mktemp("lines")
    rows = (json.dumps({"key": i, "body": text}) + "\n" for i, text in enumerate(TEXTS))
    (folder / "in.jsonl").write_text("".join(rows))
    predict.main([f"--model={model}", f"--input={folder}/in.jsonl", f"--output={folder}/out.jsonl"])
    return [json.loads(line) for line in (folder / "out.jsonl").read_text().splitlines()]


def connect(server):
    return closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=120))


def call(server, path, body=None, token=TOKEN):
    with connect(server) as connection:
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        connection.request("GET" if body is None else "POST", path, body, headers)
        response = connection.getresponse()
        text = response.read().decode()
    is_json = response.getheader("content-type") == "application/json"
    return response.status, json.loads(text) if is_json else text


def ask(server, instances, path="/predict", **options):
    return call(server, path, json.dumps({"instances": instances}), **options)


def metric(server, name, **labels):
    families = text_string_to_metric_families(call(server, "/metrics")[1])
    samples = (sample for family in families for sample in family.samples)
    return sum(s.value for s in samples if s.name == name and s.labels == labels)


def without_ids(lines):
    return [{name: value for name, value in line.items() if name != "id"} for line in lines]


def test_predictions_are_the_lines_of_predict(server, lines):
    objects = [{"key": i or 0.0, "body": text, "other": 1} for i, text in enumerate(TEXTS)]
    assert ask(server, objects, f"{ROUTE}:predict") == (200, {"predictions": lines})
    assert ask(server, [TEXTS[0], [TEXTS[1]]])[1]["predictions"] == without_ids(lines[:2])
    assert ask(server, []) == (200, {"predictions": []})


def test_concurrent_requests_share_batches_and_get_their_own_answers(server, lines):
    before = metric(server, "kjbert_batch_instances_count")
    answered = metric(server, "kjbert_requests_total", status="200")
    header = f"\r\nAuthorization: Bearer {TOKEN}\r\n".encode()
    load = serve_load.Load([serve_load.request([t]).replace(b"\r\n", header, 1) for t in TEXTS])
    load.run(server.port, 32)
    assert (len(load.latencies), load.answers.total()) == (300, 300)
    assert load.unequal_answers(1, without_ids(lines)) == 0
    assert load.unequal_answers(1, without_ids(lines[::-1])) > 250
    assert metric(server, "kjbert_batch_instances_count") - before < 150
    assert metric(server, "kjbert_requests_total", status="200") - answered == 300
    assert metric(server, "kjbert_queued_instances") == 0


def test_the_documented_way_from_a_frame_to_a_server(tmp_path, monkeypatch):
    page = (ROOT / "docs/serve.md").read_text().partition("## From a DataFrame")[2]
    script, shell = re.findall(r"```\w+\n(.*?)```", page, re.DOTALL)[:2]
    assert len((script + shell).splitlines()) < 15
    monkeypatch.chdir(tmp_path)
    write_toy_model(tmp_path / "google/bert_uncased_L-2_H-128_A-2")  # a folder comes before the hub
    rows = (f"{text},{('sad', 'glad')[label]}\n" for text, label in toy_rows(40))
    (tmp_path / "reviews.csv").write_text("review,mood\n" + "".join(rows))
    exec(script, {})
    start, request = map(shlex.split, shell.splitlines())
    with started("-m", *start[:-1], AIP_HTTP_PORT="0") as server:
        status, answer = call(server, request[-3].removeprefix("localhost:8080"), request[-1])
    expected = kjbert.load("reviews").predict(["the film was good"])
    assert (status, answer) == (200, {"predictions": expected})
    assert expected[0]["probabilities"].keys() == {"sad", "glad"}


BAD = [
    (b"", 400, "not JSON"),
    (b'{"instances": ["a"', 400, "line 1 column 19"),
    (b'{"instances": ["\xff"]}', 400, "not JSON in UTF-8"),
    (b"[" * 50_000, 400, "not JSON"),
    (b'["a"]', 400, "must be an object with a list"),
    (b'{"instances": "a"}', 400, "must be an object with a list"),
    (b'{"instances": ["a", 7]}', 400, "Item 1 is 7"),
    (b'{"instances": [["a", "b"]]}', 400, "takes a string"),
    (b'{"instances": [{"body": null}]}', 400, "text in 'body'"),
    (b'{"instances": [{"\\ud800": 1}]}', 400, "Item 0"),
    (b'{"instances": ["a"], "parameters": {"x": 1}}', 400, "no use for 'parameters'"),
    (json.dumps({"instances": ["a"] * 1001}), 413, "--max_instances"),
    (json.dumps({"instances": ["a" * 5_000_000]}), 413, "--max_request_bytes"),
    ([b" " * 60_000] * 2, 413, "--max_request_bytes"),  # chunked, with no length beforehand
]


def test_a_bad_request_gets_its_cause_and_harms_no_other(server, lines):
    with ThreadPoolExecutor(8) as pool:
        calls = [
            (pool.submit(call, server, "/predict", body), pool.submit(ask, server, [text]))
            for (body, _, _), text in zip(BAD, TEXTS, strict=False)
        ]
    for (_, status, cause), (bad, good), line in zip(BAD, calls, without_ids(lines), strict=False):
        assert bad.result()[0] == status
        assert cause in bad.result()[1]["error"]
        assert good.result() == (200, {"predictions": [line]})
    assert ask(server, ["\ud800\0", ""])[0] == 200
    assert call(server, "/predict")[0] == 405
    assert call(server, "/absent")[0] == 404


def test_endless_headers_are_cut_off(server):
    with socket.create_connection(("127.0.0.1", server.port), 120) as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\nX: ")
        with pytest.raises(ConnectionError):
            for _ in range(1000):
                connection.sendall(b"a" * 100_000)


def test_all_but_health_needs_the_token(server):
    for token in (None, "wrong", TOKEN + "é"):
        assert ask(server, ["a"], token=token)[0] == 401
        assert {call(server, p, token=token)[0] for p in ("/metrics", "/openapi.json")} == {401}
        assert {call(server, p, token=token)[0] for p in ("/health", ROUTE)} == {200}


def test_the_description_has_an_example_that_works(server):
    document = call(server, "/openapi.json")[1]
    operation = document["paths"][f"{ROUTE}:predict"]["post"]
    sent, got = (
        part["content"]["application/json"]["example"]
        for part in (operation["requestBody"], operation["responses"]["200"])
    )
    assert ask(server, sent["instances"]) == (200, got)
    assert document["security"] and "get" in document["paths"][ROUTE]


@pytest.mark.parametrize("chunked", [False, True])
def test_an_offer_of_http_2_is_ignored(server, lines, chunked):
    """Java's standard client sends these headers on every connection without TLS."""
    headers = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAQA"}
    headers["Authorization"] = f"Bearer {TOKEN}"
    with connect(server) as connection:
        for count in (1, 300):
            body = json.dumps({"instances": TEXTS[:count]}).encode()
            connection.request("POST", "/predict", [body] if chunked else body, headers)
            assert json.load(connection.getresponse()) == {
                "predictions": without_ids(lines[:count])
            }
        # Two requests in one packet, so that each body arrives together with its headers.
        extra = "".join(f"\r\n{name}: {value}" for name, value in headers.items()).encode()
        connection.sock.sendall(
            serve_load.request(TEXTS[:1]).replace(b"\r\n", extra + b"\r\n", 1) * 2
        )
        with connection.sock.makefile("rb") as answers:
            for _ in range(2):
                assert answers.readline().split()[1] == b"200"
                size = int(http.client.parse_headers(answers)["content-length"])
                assert json.loads(answers.read(size)) == {"predictions": without_ids(lines[:1])}


def test_a_cut_text_is_marked(server):
    short, long = ask(server, ["the", "the " * 200])[1]["predictions"]
    assert "truncated" not in short and long["truncated"] is True


def test_sigterm_lets_a_request_finish(server, lines):
    """The last use of the server."""
    body = json.dumps({"instances": TEXTS}).encode()
    with connect(server) as connection:
        headers = {"Authorization": f"Bearer {TOKEN}", "Content-Length": str(len(body))}
        connection.request("POST", "/predict", body[:10], headers)
        assert call(server, "/health")[0] == 200  # so the server has seen the first request
        server.send_signal(signal.SIGTERM)
        with pytest.raises(ConnectionError):
            for _ in range(2000):
                call(server, "/health")
                time.sleep(0.02)
        connection.send(body[10:])
        assert json.load(connection.getresponse()) == {"predictions": without_ids(lines)}
    assert server.wait(120) == 0
    assert server.stderr.read() == "Stopped.\n"


def never_reading(server):
    """Return a connection that has asked for more than the sockets' buffers hold."""
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    client.connect(("127.0.0.1", server.port))
    client.sendall(serve_load.request([{"body": "a", "key": "k" * 12_000_000}]))
    assert client.recv(1) == b"H"
    return client


def test_sigterm_ends_the_server_though_a_client_reads_nothing(model):
    flags = f"--model={model}", "--port=0", "--max_request_bytes=20000000", "--shutdown_seconds=1"
    with started("-m", "kjbert.serve", *flags) as server, never_reading(server):
        server.send_signal(signal.SIGTERM)
        assert server.wait(120) == 0
        assert "Gave up on 1 connection" in server.stderr.read()


def test_stalled_connections_are_dropped(model):
    code = "from kjbert import cli, serve, serving\n"
    code += "serving.options.IDLE_SECONDS = 1; cli.run(serve.main)"
    flags = f"--model={model}", "--port=0", "--max_request_bytes=20000000"
    with started("-c", code, *flags) as server, never_reading(server):
        with socket.create_connection(("127.0.0.1", server.port), 120) as silent:
            assert silent.recv(1) == b""
        sockets = psutil.Process(server.pid).net_connections
        wait_until(lambda: {each.status for each in sockets()} == {psutil.CONN_LISTEN})


def wait_until(condition):
    for _ in range(6000):
        if condition():
            return
        time.sleep(0.02)
    raise AssertionError("It never happened.")


# Serves, but notes each run of the model on a long text in a file, and holds it until a second
# file exists.
GATED_SERVER = """
import os, pathlib, time
from kjbert import cli, serve
from kjbert.inference.runners import native
folder, run = pathlib.Path(os.environ["GATE"]), native.NativeModel._run
def gated(*arguments):
    examples, indices = arguments[-2:]
    if len(examples.token_ids) > 5000:
        with open(folder / "runs", "a") as file:
            print(examples.lengths[indices].sum(), file=file)
        while not (folder / "open").exists():
            time.sleep(0.01)
    return run(*arguments)
native.NativeModel._run = gated
cli.run(serve.main)
"""


def test_long_instances_hold_up_nobody_and_are_dropped_with_their_clients(tmp_path):
    arch, task = toy_architecture(), QuestionAnswering.of_head(())
    write_preset(TrainedModel(arch, random_weights(arch, 2), task, toy_vocabulary()), tmp_path)
    (runs := tmp_path / "runs").touch()
    long, short = ["is red", "the red " * 50_000], ["is red", "the film was red"]
    flags = f"--model={tmp_path}", "--port=0", "--num_cores=1", "--max_seq_length=64"
    model = kjbert.load(tmp_path, max_seq_length=64)
    with started("-c", GATED_SERVER, *flags, GATE=str(tmp_path)) as server:
        with connect(server) as first, connect(server) as second:
            for number, client in enumerate((first, second), 1):
                client.request("POST", "/predict", json.dumps({"instances": [long]}))
                wait_until(lambda n=number: len(runs.read_text().split()) == n)
            assert ask(server, [short]) == (200, {"predictions": model.predict([short])})
        wait_until(lambda: metric(server, "kjbert_requests_total", status="499") == 2)
        (tmp_path / "open").touch()
        medium = ["is red", " ".join(TEXTS)]  # which also runs in slices
        assert ask(server, [medium]) == (200, {"predictions": model.predict([medium])})
    assert sum(map(int, runs.read_text().split())) < 10_000  # of the 200,000 tokens that were left


@pytest.mark.parametrize("kernels", ["native", "xla"])
def test_a_classifier_in_windows_gives_the_same_answer_in_steps(kernels):
    arch, task = toy_architecture(), SingleLabel(("a", "b"), num_texts=1, truncation="windows")
    model = TrainedModel(arch, random_weights(arch, 2), task, toy_vocabulary())
    predictor = Predictor(model, CorePlan(1, 1, 1), settings=TrainingSettings(kernels=kernels))
    examples, steps = predictor.encode([(" ".join(TEXTS),), ("red",)]).examples, []
    found = predictor.logits_in_slices(examples, lambda step: steps.append(step) or step(False))
    np.testing.assert_allclose(found, predictor.logits(examples), atol=1e-5)
    assert len(steps) > 1


@pytest.mark.parametrize(
    ("variables", "flags", "message"),
    [
        ({}, [], "--model is required"),
        ({}, ["--model=absent", "--port=0"], "absent does not exist"),
        ({"AIP_HTTP_PORT": "http"}, ["--model=m"], "AIP_HTTP_PORT=http, but it must be a whole"),
        ({"AIP_PREDICT_ROUTE": "predict"}, ["--model=m"], "must be a plain path"),
        ({"AIP_HEALTH_ROUTE": "/metrics"}, ["--model=m"], "must be a plain path"),
        ({"KJBERT_SERVE_TOKEN": ""}, ["--model=m"], "must hold one word"),
        ({}, ["--model=m", "--token_file=/dev/null"], "must hold one word"),
        ({}, ["--model=m", "--token_file=absent"], "cannot be read"),
    ],
)
def test_a_wrong_setting_is_refused(monkeypatch, variables, flags, message):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(InputError, match=message):
        serve.main(flags)


def test_a_port_in_use_is_refused_before_the_model_is_read():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(InputError, match="in use"):
        serve.main(["--model=absent", f"--port={taken.getsockname()[1]}"])
