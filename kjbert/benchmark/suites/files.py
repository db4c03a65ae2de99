"""The suites that time a short file against a long one: read and predict."""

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

_READ_ROWS, _READ_FACTOR, _PREDICT_FACTOR = 100_000, 10, 4  # A factor is long file over short.
_PIPELINE_BATCH, _LATENCY_CALLS = 32, 200


def read(harness: Harness) -> dict[str, Any]:
    """Time reading and tokenizing a table, and one ten times as long."""
    settings, rows, contestants = harness.settings(), harness.rows or _READ_ROWS, []
    texts = datasets.glue_rows(settings.data, "train")
    # Ten small tables are read, so that both contestants run for about the same time.
    for name, tables in (("small", _READ_FACTOR), ("large", 1)):
        files = [harness.folder(name) / f"rows_{number}.csv" for number in range(tables)]
        datasets.write_short_tables(files, texts, rows * _READ_FACTOR // tables)
        progress = harness.folder(name) / "progress.jsonl"
        job = json.dumps([asdict(settings.model), settings.data.max_seq_length])
        reader = harness.module(name, __name__, job, str(progress), *map(str, files))
        contestants.append(replace(reader, progress=progress))
    programs = {}
    for name, seen in harness.take_turns(contestants).items():
        first, last = seen.events[0], seen.events[-1]
        seconds = (last.clock - first.clock) / (len(seen.events) - 1)
        programs[name] = {
            "rows": last.line["rows"],
            "read_seconds": seconds,
            "rows_per_second": figures.ratio(last.line["rows"], seconds),
            "peak_gb": seen.peak_bytes / 1e9,
        }
    ratio = figures.ratio(programs["large"]["read_seconds"], programs["small"]["read_seconds"])
    return {"programs": programs, "read_ratio": ratio}


def _read_tables(argv: list[str]) -> None:
    """The contestant of `read`. It reports progress before the first table and after each."""
    (model, length), progress = json.loads(argv[0]), ProgressFile(argv[1])
    source = open_source(ModelSettings(**model))
    source.task = None  # The generated tables have labels of their own.
    progress.write(rows=0)
    for file in argv[2:]:
        settings = JobSettings(data=DataSettings(train_dataset_path=file, max_seq_length=length))
        data = read_data(settings, source)
        progress.write(rows=sum(len(split or ()) for split in (data.train, *data.evals.values())))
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
    seen = harness.take_turns(contestants)
    counts = {name: len(content) for name, content in files.items()}
    for name, count in counts.items():
        if (written := (folder / f"{name}.jsonl").read_bytes().count(b"\n")) != count:
            raise RunError(f"kjbert.predict wrote {written:,} lines for {count:,} rows.")
    calls = [rows[number % len(rows)][0] for number in range(_LATENCY_CALLS)]
    latencies = harness.worker("latency", "files:time_calls", str(model), calls).answer()
    return prediction_figures(seen, counts, latencies)


def time_calls(model: str, calls: Sequence[Any]) -> list[float]:
    """Return the seconds of each prediction of one text or pair. These are too short for turns."""
    predictor = kjbert.load(model)
    predictor.warm_up()
    return [timed(predictor.predict, [t if len(t) == 2 else t[0]]).seconds for t in calls]


def prediction_figures(
    seen: Mapping[str, turns.Measurement], counts: Mapping[str, int], latencies: Sequence[float]
) -> dict[str, Any]:
    """Work out the figures. kjbert's rate is the long file's extra rows over its extra time."""
    short, long, peer = seen["kjbert_short"], seen["kjbert"], seen.get("hf_pipeline")
    kernels = "native" if choose_instruction_set("auto") else "xla"
    programs = {
        name: dict(figures.resources(seen[name]), rows=count, precision="float32", kernels=kernels)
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
