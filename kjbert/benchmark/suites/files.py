"""The suites that time a short file against a long one: read and predict."""

import csv
import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np

import kjbert
from kjbert import cli
from kjbert.benchmark import datasets, figures, turns
from kjbert.benchmark.harness import Harness, timed
from kjbert.benchmark.peers.peer_job import ProgressFile
from kjbert.config.settings import DataSettings, JobSettings, ModelSettings
from kjbert.errors import RunError
from kjbert.kernels.choice import choose_instruction_set
from kjbert.studies.step_timer import read_data
from kjbert.weights.source import open_source

logger = logging.getLogger(__name__)

_READ_ROWS = 100_000  # in the short file
_READ_FACTOR, _PREDICT_FACTOR = 10, 4  # how many times as many rows the long file has
_LABELS = "no", "yes"
_PIPELINE_BATCH, _LATENCY_CALLS = 32, 200


def read(harness: Harness) -> dict[str, Any]:
    """Time reading and tokenizing a table, and one ten times as long."""
    settings, rows, contestants = harness.settings(), harness.rows or _READ_ROWS, []
    train_rows = datasets.glue_rows(settings.data, "train")
    # Ten small tables are read, so that both contestants run for about the same time.
    for name, tables in (("small", _READ_FACTOR), ("large", 1)):
        files = [harness.folder(name) / f"rows_{number}.csv" for number in range(tables)]
        texts, count = datasets.random_texts(train_rows, 5, 15), rows * _READ_FACTOR // tables
        for path in files:
            with path.open("w", encoding="utf-8", newline="") as file:
                file.write("text,label\r\n")
                csv.writer(file).writerows((next(texts), _LABELS[i % 2]) for i in range(count))
        progress = harness.folder(name) / "progress.jsonl"
        job = json.dumps([asdict(settings.model), settings.data.max_seq_length])
        reader = harness.module(name, __name__, job, str(progress), *map(str, files))
        contestants.append(replace(reader, progress=progress))
    programs = {}
    for name, run in harness.take_turns(contestants).items():
        first, last = run.events[0], run.events[-1]
        seconds = (last.clock - first.clock) / (len(run.events) - 1)  # the mean for one table
        programs[name] = {
            "rows": last.line["rows"],
            "read_seconds": seconds,
            "rows_per_second": figures.ratio(last.line["rows"], seconds),
            "peak_gb": run.peak_bytes / 1e9,
        }
    ratio = figures.ratio(programs["large"]["read_seconds"], programs["small"]["read_seconds"])
    return {"programs": programs, "read_ratio": ratio}


def _read_tables(argv: list[str]) -> None:
    """Read tables, as the process that `read` times. Report progress before and after each."""
    job, progress_path, *files = argv
    (model, length), progress = json.loads(job), ProgressFile(progress_path)
    source = open_source(ModelSettings(**model))
    source.task = None  # The generated tables have labels of their own.
    progress.write(rows=0)
    for file in files:
        settings = JobSettings(data=DataSettings(train_dataset_path=file, max_seq_length=length))
        data = read_data(settings, source)
        progress.write(rows=len(data.train or ()) + sum(map(len, data.evals.values())))
        del data  # Otherwise the peak memory would include two tables.


def predict(harness: Harness) -> dict[str, Any]:
    """Time `kjbert predict` on two files beside the transformers pipeline, then single texts."""
    data, folder, contestants = harness.settings().data, harness.folder("rows"), []
    rows = datasets.glue_rows(data, "test", harness.rows)
    files = {"kjbert_short": rows, "kjbert": rows * _PREDICT_FACTOR}
    model = harness.job_dir("model")
    for name, content in files.items():
        path = datasets.write_glue(folder / f"{name}.tsv", data, "test", content)
        flags = f"--model={model}", f"--input={path}", f"--output={folder / name}.jsonl"
        contestants.append(harness.module(name, "kjbert.predict", *flags))
    if harness.peers:
        job = {
            "model": str(model / "export" / "huggingface"),
            "rows": datasets.write_for_peers(folder / "rows.jsonl", rows),
            "batch_size": _PIPELINE_BATCH,
            "max_seq_length": data.max_seq_length or 128,
        }
        contestants.append(replace(harness.peer("hf_pipeline", job), endless=True))
        turns.rehearse_imports(contestants[-1])
    harness.trained_model("huggingface")
    runs = harness.take_turns(contestants)
    counts = {name: len(content) for name, content in files.items()}
    for name, count in counts.items():
        if (written := (folder / f"{name}.jsonl").read_bytes().count(b"\n")) != count:
            raise RunError(f"kjbert.predict wrote {written:,} lines for {count:,} rows.")
    calls = [rows[number % len(rows)][0] for number in range(_LATENCY_CALLS)]
    latencies = harness.worker("latency", "files:time_calls", str(model), calls).answer()
    return prediction_figures(runs, counts, latencies)


def time_calls(model: str, calls: Sequence[Any]) -> list[float]:
    """Return the seconds of each prediction of one text or pair. These are too short for turns."""
    predictor = kjbert.load(model)
    predictor.warm_up()
    return [timed(predictor.predict, [t if len(t) == 2 else t[0]]).seconds for t in calls]


def prediction_figures(
    runs: Mapping[str, turns.Measurement], counts: Mapping[str, int], latencies: Sequence[float]
) -> dict[str, Any]:
    """Return the figures of `predict`. kjbert's rate is the extra rows over the extra time."""
    short, long, peer = runs["kjbert_short"], runs["kjbert"], runs.get("hf_pipeline")
    kernels = "native" if choose_instruction_set("auto") else "xla"
    programs = {
        name: dict(figures.resources(runs[name]), rows=count, precision="float32", kernels=kernels)
        for name, count in counts.items()
    }
    extra_rows = counts["kjbert"] - counts["kjbert_short"]
    speed = figures.ratio(extra_rows, max(long.seconds - short.seconds, 0.0))
    programs["kjbert"]["rows_per_second"] = speed
    if long.seconds < 1.5 * short.seconds:
        logger.warning("Start-up took most of the time, so the rate is not firm. Raise --rows.")
    if peer:
        rate, memory = figures.rate_during(peer, (short.ended, long.ended)), peer.peak_bytes / 1e9
        programs["hf_pipeline"] = dict(rows_per_second=rate, peak_gb=memory, precision="float32")
        programs["kjbert"]["speed_ratio"] = figures.ratio(speed, rate)
    return {
        "baseline": "hf_pipeline" if peer else None,
        "programs": programs,
        "memory_ratio": figures.ratio(long.peak_bytes, short.peak_bytes),
        "latency_median_ms": 1000 * float(np.median(latencies)),
        "latency_p95_ms": 1000 * float(np.percentile(latencies, 95)),
    }


if __name__ == "__main__":
    cli.run(_read_tables)
