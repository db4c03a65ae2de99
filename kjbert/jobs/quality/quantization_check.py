"""Scores a quantized model beside float32 on its job's validation rows, and logs the change."""

import json
import logging
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
import xxhash

from kjbert.config.resolve import MODES
from kjbert.config.settings import DataSettings, is_path
from kjbert.data.examples import Examples
from kjbert.data.search.examples import sample_of_queries
from kjbert.errors import InputError, RunError
from kjbert.inference.predictor import Predictor
from kjbert.inference.runners.gathering import gather
from kjbert.jobs.files.directory import METRICS, RECORD, JobDirectory, job_of
from kjbert.model.spec import TrainedModel
from kjbert.runtime.planning.plan import CorePlan
from kjbert.scratch import cache_dir
from kjbert.tasks.task import gain
from kjbert.wording import count

log = logging.getLogger(__name__)

MOST_TOKENS = 100_000  # the limit on scored tokens: a minute or two for BERT-base on two cores
_NOTABLE = 0.005  # A loss of this much in the leading metric is logged as a warning.
# An export is refused if it loses more of its leading metric, or has a larger `relative_error`.
_MAX_LOSS, _MAX_LOGIT_ERROR = 0.01, 0.1


class InaccurateExportError(RunError):
    """A quantized export failed its check, and must not be published."""


def report_onnx(
    model: TrainedModel, cores: CorePlan, rows: Examples | JobDirectory | None, path: Path
) -> None:
    """Check the int8 graph at `path` against float32, and log the change.

    `rows` are the validation rows, or the job that has them. Where they are missing, or too few to
    show a loss of one point, the logits are compared on made-up rows.

    Raises:
        InaccurateExportError: if the graph fails.
    """
    from kjbert.inference.runners.onnx import onnx_runner
    from kjbert.weights.onnx.comparison import relative_error

    def outcomes(examples: Examples) -> np.ndarray:
        run = onnx_runner(path, model.task, cores.threads)
        return gather(model.task, run, examples, as_outcomes=True)

    try:
        examples = rows if isinstance(rows, Examples) else _validation_rows(rows, model)
    except InputError as error:
        log.info("The accuracy of onnx_int8 cannot be measured. %s", error)
    else:
        loss, text = _change("onnx_int8", outcomes, model, cores, examples)
        one_row = 1 / len(examples)
        if round(loss - max(_MAX_LOSS, one_row), 9) > 0:
            raise InaccurateExportError(f"{text} That loses more than a point.")
        log.log(_level(loss), "%s", text)
        if one_row <= _MAX_LOSS:
            return
    share = relative_error(model, path, cores.threads)
    text = f"On made-up rows, the logits of onnx_int8 differ from float32's by {share:.1%}."
    if not share <= _MAX_LOGIT_ERROR:
        raise InaccurateExportError(f"{text} The limit is {_MAX_LOGIT_ERROR:.0%}.")
    log.info("%s", text)


def report_precision(path: str, predictor: Predictor) -> None:
    """Log what the precision of a still unused `predictor` costs. The result is cached."""
    precision, job = predictor.precision, None
    if precision == "float32":
        return
    with suppress(InputError):
        job = job_of(path)
    cache_file = None
    if job and job.exists(RECORD) and job.exists(METRICS):
        key = xxhash.xxh3_128_hexdigest(job.read_bytes(RECORD) + job.read_bytes(METRICS))
        cache_file = cache_dir("lossy") / f"{key}-{precision}.json"
        with suppress(OSError, ValueError, TypeError):
            level, text = json.loads(cache_file.read_bytes())
            return log.log(level, "%s", text)
    model = predictor.model
    try:
        examples = _validation_rows(job, model)
    except InputError as error:
        remedy = f"`kjbert evaluate --precision={precision}` scores a file."
        return log.info("The accuracy of %s is not measured. %s %s", precision, error, remedy)
    log.info("Scoring %s beside float32, once for this model.", precision)
    loss, text = _change(precision, predictor.outcomes, model, predictor.cores, examples)
    log.log(_level(loss), "%s", text)
    if cache_file:
        with suppress(OSError):
            cache_file.write_text(json.dumps([_level(loss), text]))


def _change(
    precision: str,
    outcomes: Callable[[Examples], np.ndarray],
    model: TrainedModel,
    cores: CorePlan,
    all_rows: Examples,
) -> tuple[float, str]:
    """Return the leading metric's loss by quantization, and a sentence with the scores."""
    task, kept = model.task, max(1, len(all_rows) * MOST_TOKENS // len(all_rows.token_ids))
    examples, rows = all_rows, count(len(all_rows), "validation row")
    if task.searches:
        examples = sample_of_queries(task, all_rows, MOST_TOKENS)
        rows = rows if examples is all_rows else f"a sample of the {rows} and their documents"
    elif kept < len(all_rows):
        chosen = np.random.default_rng(0).permutation(len(all_rows))[:kept]
        examples, rows = all_rows.take(chosen), f"{kept:,} of {rows}"
    exact, quantized = (
        task.score(run(examples), examples.truth, examples.weights)
        for run in (Predictor(model, cores).outcomes, outcomes)
    )
    changes = ", ".join(
        f"{name} {quantized[name]:.4f} ({quantized[name] - exact[name]:+.4f})"
        for name in dict.fromkeys([*task.headline, "loss"])
    )
    lead = task.headline[0]
    loss = -gain(lead, exact[lead], quantized[lead]) / max(1, abs(exact[lead]))
    return loss, f"{precision} on {rows}, with the change from float32: {changes}."


def _level(loss: float) -> int:
    return logging.WARNING if loss >= _NOTABLE else logging.INFO


def _validation_rows(job: JobDirectory | None, model: TrainedModel) -> Examples:
    """Read a job's validation rows again, but never from the network or from a pipe."""
    # Imported here, so that predicting in float32 does not wait for it.
    from kjbert.jobs.files.replay import as_trained, read_again

    record = job and job.record()
    if not job or not record or not record.validated:
        raise InputError("The model has no job with validation rows.")
    settings, seed = as_trained(DataSettings(), record)
    given = settings.eval_dataset_path or settings.train_dataset_path or settings.data_dir
    if not is_path(given) or settings.tfds_name or "://" in given:
        raise InputError("The job's validation rows are not in files on this machine.")
    try:
        keywords = {"trained_task": model.task, "seed": seed, "history": job.split_history()}
        return read_again(given, settings, MODES["eval"], model, **keywords).evals["eval"]
    except InputError:
        raise InputError(f"The job's validation rows can no longer be read from {given}.") from None
