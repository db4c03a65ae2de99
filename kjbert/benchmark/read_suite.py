"""The suite that reads and tokenizes a table, and one ten times as long."""

import json
import logging
from dataclasses import asdict, replace
from typing import Any

from kjbert import cli
from kjbert.benchmark import figures, inputs
from kjbert.benchmark.peers.peer_job import Progress
from kjbert.benchmark.turns import take_turns
from kjbert.benchmark.workspace import Workspace
from kjbert.config.settings import DataSettings, ModelSettings, Stages
from kjbert.data.load import load_job_data
from kjbert.weights.source import open_source

logger = logging.getLogger(__name__)

ROWS, FACTOR = 100_000, 10


def run(workspace: Workspace) -> dict[str, Any]:
    settings = workspace.settings()
    source = inputs.glue_rows(settings.data, "train")
    small = workspace.rows or ROWS
    # The small table is read ten times, so that both programs span the same stretch.
    plans = {"small": (small, FACTOR), "large": (small * FACTOR, 1)}
    programs = []
    for name, (rows, passes) in plans.items():
        folder = workspace.folder(name)
        files = [folder / f"rows_{number}.csv" for number in range(passes)]
        inputs.write_short_tables(files, source, rows)
        progress = folder / "progress.jsonl"
        job = {
            "files": [str(file) for file in files],
            "progress": str(progress),
            "model": asdict(settings.model),
            "max_seq_length": settings.data.max_seq_length,
        }
        program = workspace.kjbert(name, __name__, json.dumps(job))
        programs.append(replace(program, progress=progress))
    logger.info("Reading %s and %s rows in turns.", f"{small:,}", f"{small * FACTOR:,}")
    results = {}
    for name, record in take_turns(programs, workspace.turn_seconds).items():
        first, last = record.events[0], record.events[-1]
        seconds = (last.clock - first.clock) / plans[name][1]
        results[name] = {
            "rows": last.line["rows"],
            "read_seconds": seconds,
            "rows_per_second": figures.ratio(last.line["rows"], seconds),
            "peak_gb": figures.resources(record)["peak_gb"],
        }
    ratio = figures.ratio(results["large"]["read_seconds"], results["small"]["read_seconds"])
    return {"programs": results, "read_ratio": ratio}


def _read_tables(argv: list[str]) -> None:
    """The contestant. It writes a progress line before the first table, and one after each."""
    job = json.loads(argv[0])
    source, progress = open_source(ModelSettings(**job["model"])), Progress(job["progress"])
    progress.write(rows=0)
    for file in job["files"]:
        data = load_job_data(
            DataSettings(train_dataset_path=file, max_seq_length=job["max_seq_length"]),
            Stages(),
            architecture=source.architecture,
            vocabulary=source.vocabulary,
            trained_task=None,
            seed=0,
        )
        progress.write(rows=sum(len(split or ()) for split in (data.train, *data.evals.values())))
        del data  # or the peak would hold two tables


if __name__ == "__main__":
    cli.run(_read_tables)
