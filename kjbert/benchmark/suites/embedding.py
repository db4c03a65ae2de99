"""The suite that times `kjbert embed` in each precision beside sentence-transformers."""

import json
import logging
import random
from dataclasses import replace
from typing import Any

import numpy as np

from kjbert.benchmark import datasets, figures, peer_jobs
from kjbert.benchmark.harness import Harness
from kjbert.errors import InputError
from kjbert.inference.predictor import PRECISIONS
from kjbert.kernels.choice import choose_instruction_set
from kjbert.storage import paths
from kjbert.tasks.sentence_encoder import unit_length
from kjbert.weights.hubs import fetch
from kjbert.weights.source import open_source

logger = logging.getLogger(__name__)

_PEER = "st_encode"
_ROWS = 8000


def embed(harness: Harness) -> dict[str, Any]:
    """Embed the first text of the task's training rows, from a file of JSON Lines to an .npy file.

    kjbert's rate leaves out the time of the same command on one row. The peer's leaves out its
    start, its trials of settings and all files.
    """
    settings, folder = harness.settings(), harness.folder("rows")
    source, model = open_source(settings.model), settings.model.initial_checkpoint or ""
    if not source.is_sentence_encoder:
        raise InputError(
            "--suite=embed needs a sentence encoder, such as "
            "--initial_checkpoint=sentence-transformers/all-MiniLM-L6-v2."
        )
    rows = datasets.glue_rows(settings.data, "train", harness.rows or _ROWS)
    texts = random.Random(0).sample([texts[0] for texts, _ in rows], len(rows))
    precisions = PRECISIONS if choose_instruction_set("auto") else PRECISIONS[:1]
    contestants = []
    for precision in precisions:
        for name, part in ((precision, texts), (f"{precision}_start", texts[:1])):
            lines = (json.dumps({"text": text}) + "\n" for text in part)
            (folder / f"{name}.jsonl").write_text("".join(lines))
            files = f"--input={folder / name}.jsonl", f"--output={folder / name}.npy"
            flags = f"--model={model}", f"--precision={precision}", *files
            contestants.append(harness.module(name, "kjbert.embed", *flags))
    if harness.peers:
        job = {
            "model": str(paths.local(model) if paths.is_dir(model) else fetch(model)),
            "rows": datasets.write_for_peers(folder / "rows.jsonl", (((t,), None) for t in texts)),
            "vectors": str(folder / f"{_PEER}.npy"),
            "precisions": sorted({"float32", peer_jobs.arithmetic("hf_grouped")["precision"]}),
        }
        contestants.append(replace(harness.peer(_PEER, job), endless=True))
        logger.info("sentence-transformers first finds its fastest setting.")
    runs = harness.take_turns(contestants)

    baseline = _PEER if harness.peers else "float32"
    expected = unit_length(np.load(folder / f"{baseline}.npy"))
    programs: dict[str, Any] = {}
    for name in precisions:
        seconds = max(runs[name].seconds - runs[f"{name}_start"].seconds, 0.0)
        if seconds < runs[name].seconds / 3:
            logger.warning("Start-up took most of %s's time. Raise --rows for a firm rate.", name)
        vectors = unit_length(np.load(folder / f"{name}.npy")[: len(expected)])
        programs[name] = figures.resources(runs[name]) | {
            "precision": name,
            "rows": len(texts),
            "rows_per_second": figures.ratio(len(texts) - 1, seconds),
            "lowest_cosine": float((vectors * expected).sum(1).min()),
        }
    if peer := runs.get(_PEER):
        rate, setting = figures.rate(figures.timed_steps(peer)), peer.events[0].line["setting"]
        if rate is None:
            logger.warning("sentence-transformers finished no round in time. Raise --rows.")
        programs[_PEER] = {"rows_per_second": rate}
        programs[_PEER] |= {"precision": setting.pop("precision"), "best": json.dumps(setting)}
    for program in programs.values():
        rates = program["rows_per_second"], programs[baseline]["rows_per_second"]
        program["speed_ratio"] = figures.ratio(*rates)
    return {"baseline": baseline, "programs": programs}
