"""What needs a model that stops or fails on cue."""

import asyncio
import functools
import json
import threading
from types import SimpleNamespace

import pytest

from kjbert.data.glue.tasks import find_task
from kjbert.errors import RunError
from kjbert.inference.selection import Selection
from kjbert.serving import options
from kjbert.serving.app import App
from kjbert.serving.instances import Service
from kjbert.serving.options import Options
from kjbert.tasks import SingleLabel

TASK = SingleLabel(("a", "b"), num_texts=1)


class Echo(Service):
    """Answers with the texts that it got, while its gate is open."""

    def __init__(self, task=TASK):
        super().__init__(SimpleNamespace(tokenizer=None), Selection(task))
        self.gate, self.batches, self.halved = threading.Event(), [], []
        self.gate.set()

    def predict(self, rows, halved):
        assert self.gate.wait(120)
        self.batches.append(len(rows))
        self.halved.append(halved)
        if ("fatal",) in rows:
            raise RunError("Not finite.")
        return [{"texts": list(row)} for row in rows]

    def predict_in_steps(self, rows, schedule):
        return [line for row in rows for line in schedule(functools.partial(self.predict, [row]))]


async def call(app, instances=None, then=None):
    """POST /predict, or GET /health without instances. `then` is the client's next message."""
    body = json.dumps({"instances": instances}).encode()
    messages, sent = asyncio.Queue(), asyncio.Queue()
    if instances != "never":
        messages.put_nowait({"type": "http.request", "body": body})
    if then:
        messages.put_nowait({"type": then})
    method, path = ("GET", "/health") if instances is None else ("POST", "/predict")
    scope = {"type": "http", "method": method, "path": path, "headers": []}
    await app(scope, messages.get, sent.put)
    return sent.get_nowait()["status"], json.loads(sent.get_nowait()["body"] or "null")


def run(scenario, service, **settings):
    async def main():
        app = App(service, Options(**settings))
        await app.warm_up()
        service.batches.clear()
        return await scenario(app)

    return asyncio.run(main())


def together(service, *requests, **settings):
    return run(lambda app: asyncio.gather(*(call(app, r) for r in requests)), service, **settings)


def test_nothing_is_healthy_before_the_model_has_run():
    async def main():
        service = Echo()
        service.gate.clear()
        app = App(service, Options())
        warming = asyncio.create_task(app.warm_up())
        await asyncio.sleep(0.01)
        before = [(await call(app, instances))[0] for instances in (None, ["a"])]
        service.gate.set()
        await warming
        return before, (await call(app))[0]

    assert asyncio.run(main()) == ([503, 503], 200)


@pytest.mark.parametrize(
    ("instances", "limit"),
    [(["a"] * 32, {"max_queue": 64 * 32}), (["a" * 81], {"max_request_bytes": 100})],
)
def test_a_full_queue_refuses_and_recovers(instances, limit):
    async def scenario(app):
        flood = await asyncio.gather(*(call(app, instances) for _ in range(70)))
        return [status for status, _ in [*flood, await call(app, instances)]]

    assert run(scenario, Echo(), **limit) == [200] * 64 + [503] * 6 + [200]


def test_a_failure_of_the_model_reaches_only_the_request_that_caused_it():
    service = Echo()
    assert together(service, ["x"], ["fatal"], ["y", "z"]) == [
        (200, {"predictions": [{"texts": ["x"]}]}),
        (500, {"error": "Not finite."}),
        (200, {"predictions": [{"texts": ["y"]}, {"texts": ["z"]}]}),
    ]
    assert sorted(service.batches) == [1, 1, 2, 2]


def test_a_lone_request_has_all_the_threads_and_a_crowd_two_batches():
    service = Echo()
    together(service, *[["a"]] * 10)
    assert (service.batches, service.halved) == ([5, 5], [False, True, True])


def test_large_requests_take_turns():
    class Steps(Echo):
        def predict(self, rows, halved):
            order.append(rows[0][0][0])
            return super().predict(rows, halved)

    async def scenario(app):
        service.gate.clear()
        calls = [asyncio.create_task(call(app, [name * 99] * 300)) for name in "xyz"]
        await asyncio.sleep(0.05)
        service.gate.set()
        return await asyncio.gather(*calls)

    service, order = Steps(), []
    answers = run(scenario, service)
    assert [answer["predictions"] for _, answer in answers] == [
        [{"texts": [name * 99]}] * 300 for name in "xyz"
    ]
    assert set(order[:300]) >= set("xyz")


def test_a_client_that_stalls_or_leaves_is_given_up(monkeypatch):
    monkeypatch.setattr(options, "BODY_SECONDS", 0.01)
    service = Echo()
    assert run(lambda app: call(app, "never"), service)[0] == 408

    async def scenario(app):
        service.gate.clear()
        running = [asyncio.create_task(call(app, [text])) for text in "ab"]  # one in each lane
        await asyncio.sleep(0.01)
        status, _ = await call(app, ["c"] * 5, "http.disconnect")
        service.gate.set()
        await asyncio.gather(*running, call(app, ["d"]))
        return status

    assert run(scenario, service) == 499
    assert service.batches == [1, 1, 1]


@pytest.mark.parametrize(
    ("task", "instance", "texts"),
    [
        (find_task("rte").task(128, "head"), {"sentence2": "y", "sentence1": "x"}, ["x", "y"]),
        (find_task("rte").task(128, "head"), ["x", "y"], ["x", "y"]),
        (SingleLabel(), {"text": "y", "Query": "x"}, ["x", "y"]),
        (SingleLabel(), {"text": "x", "text_pair": "y"}, ["x", "y"]),
        (SingleLabel(), {"text": "x"}, ["x"]),
        (SingleLabel(num_texts=1, text_columns=("data.text",)), {"data": {"text": "x"}}, ["x"]),
        (
            SingleLabel(num_texts=1, text_columns=("a", "b", "c")),
            {"c": "z", "b": " ", "a": "x"},
            ["x z"],
        ),
    ],
)
def test_an_object_is_read_by_the_columns_of_the_job(task, instance, texts):
    assert together(Echo(task), [instance]) == [(200, {"predictions": [{"texts": texts}]})]
