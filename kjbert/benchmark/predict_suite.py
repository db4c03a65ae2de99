"""The suite that times `kjbert.predict` beside the transformers pipeline."""

import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

import kjbert
from kjbert.benchmark import figures, inputs
from kjbert.benchmark.contestant import Record
from kjbert.benchmark.turns import run_alone, take_turns
from kjbert.benchmark.workspace import Workspace
from kjbert.errors import RunError
from kjbert.kernels.choice import choose_instruction_set

logger = logging.getLogger(__name__)

FACTOR = 4
PIPELINE_BATCH = 32
LATENCY_CALLS = 200


def run(workspace: Workspace) -> dict[str, Any]:
    settings = workspace.settings()
    task, rows = inputs.glue_task(settings.data), inputs.glue_rows(settings.data, "test")
    rows = list(inputs.repeated(rows, workspace.rows or len(rows)))
    folder, model = workspace.folder("rows"), workspace.job_dir("model")
    peers = []
    if workspace.peers:
        job = {
            "model": str(model / "export" / "huggingface"),
            "rows": inputs.write_for_peers(folder / "rows.jsonl", rows),
            "batch_size": PIPELINE_BATCH,
            "max_seq_length": settings.data.max_seq_length or 128,
        }
        peers.append(replace(workspace.peer("hf_pipeline", "run_pipeline.py", job), endless=True))
        workspace.rehearse_imports(peers[0])
    logger.info("Training the model, untimed, in a scratch folder and not in --job-dir.")
    run_alone(workspace.train("model", "--export_formats=huggingface"))

    counts = {"kjbert_short": len(rows), "kjbert": len(rows) * FACTOR}
    ours = []
    for name, count in counts.items():
        path = inputs.write_glue(folder / f"{name}.tsv", task, "test", inputs.repeated(rows, count))
        flags = f"--model={model}", f"--input={path}", f"--output={folder / name}.jsonl"
        ours.append(workspace.kjbert(name, "kjbert.predict", *flags))
    logger.info("Predicting %s rows in turns.", " and ".join(f"{n:,}" for n in counts.values()))
    records = take_turns(ours + peers, workspace.turn_seconds)
    for name, count in counts.items():
        with (folder / f"{name}.jsonl").open("rb") as file:
            if (written := sum(1 for _ in file)) != count:
                raise RunError(f"kjbert.predict wrote {written:,} lines for {count:,} rows.")

    calls = [texts for texts, _ in inputs.repeated(rows, LATENCY_CALLS)]
    with workspace.worker("latency", "predict_suite:time_calls", str(model), calls) as worker:
        result = summarize(records, counts, worker.answer())
    for name, own in result["programs"].items():
        own["precision"] = "float32"  # whatever the model was trained in
        if name in counts:
            own["kernels"] = "native" if choose_instruction_set("auto") else "xla"
    return result


def time_calls(model: str, calls: Sequence[Any]) -> list[float]:
    """A call is far shorter than a turn, so this runs alone and times itself."""
    predictor = kjbert.load(model)
    predictor.warm_up()
    seconds = []
    for texts in calls:
        start = time.perf_counter()
        predictor.predict([texts if len(texts) == 2 else texts[0]])
        seconds.append(time.perf_counter() - start)
    return seconds


def summarize(
    records: Mapping[str, Record], counts: Mapping[str, int], latencies: Sequence[float]
) -> dict[str, Any]:
    """kjbert's steady rate is the long file's further rows over its further time."""
    short, long = records["kjbert_short"], records["kjbert"]
    programs = {name: {"rows": n, **figures.resources(records[name])} for name, n in counts.items()}
    speed = figures.ratio(
        counts["kjbert"] - counts["kjbert_short"], max(long.seconds - short.seconds, 0.0)
    )
    programs["kjbert"]["rows_per_second"] = speed
    if long.seconds < 1.5 * short.seconds:
        logger.warning("Start-up took most of the time, so the rate is not firm. Raise --rows.")
    peer = records.get("hf_pipeline")
    if peer:
        theirs = figures.rate_during(peer, (short.ended, long.ended))
        programs["hf_pipeline"] = {"rows_per_second": theirs, "peak_gb": peer.peak_bytes / 1e9}
        programs["kjbert"]["speed_ratio"] = figures.ratio(speed, theirs)
    milliseconds = 1000 * np.array(latencies)
    return {
        "baseline": "hf_pipeline" if peer else None,
        "programs": programs,
        "memory_ratio": figures.ratio(long.peak_bytes, short.peak_bytes),
        "latency_median_ms": float(np.median(milliseconds)),
        "latency_p95_ms": float(np.percentile(milliseconds, 95)),
    }
