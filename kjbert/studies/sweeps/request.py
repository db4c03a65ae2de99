"""Parses the flags of `sweep` into a base job and the values to vary."""

import csv
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from kjbert.config import foreign
from kjbert.config.defaults import current_defaults
from kjbert.config.reader import FlagReader, Given
from kjbert.config.suggestions import suggest
from kjbert.config.table import TRAIN_FLAGS
from kjbert.config.usage import answer_help
from kjbert.errors import InputError
from kjbert.flag import Flag

log = logging.getLogger(__name__)

_SUMMARY = (
    "Train with several values of some flags, over several seeds, and compare the results. It "
    "takes the flags of train, as in --flagfile=rte.flags --sweep=learning_rate=2e-5,5e-5. Here "
    "--num_cores is for all trials together."
)
MAX_SEARCH_TRIALS, _DEFAULT_TRIALS = 1000, 20
NUMERIC = ("integer", "float", "number")
# fmt: off
FLAGS = tuple(replace(flag, topic="sweep") for flag in (
    Flag("sweep", "string", "FLAG=V1,V2: the values to try; in an adaptive search also "
         "FLAG=LOW..HIGH. A later one for the same flag replaces it, and FLAG= drops it.",
         repeatable=True),
    Flag("design", "choice", "Every combination; one flag at a time with the others as given; or a "
         "search that goes by the scores so far and stops bad trials early, which without --sweep "
         "is of the rate, batch size and epochs. Tasks and models are always crossed with it.",
         default="grid", choices=("grid", "one_at_a_time", "adaptive")),
    Flag("max_trials", "integer", "The settings that an adaptive search tries for each task and "
         "model.", minimum=1, maximum=MAX_SEARCH_TRIALS,
         default_text=f"{_DEFAULT_TRIALS}, unless max_minutes is given"),
    Flag("max_minutes", "float", "An adaptive search tries no new setting after this time, which "
         "counts its earlier runs too.", above=0),
    Flag("num_seeds", "integer", "Trials of each setting, with seeds from --seed up. An adaptive "
         "search gives the further seeds to its best settings only.", default=1, minimum=1,
         maximum=1000),
    Flag("cores_per_trial", "integer",
         "0 is one, or more where memory or the number of trials would leave cores idle.",
         default=0, minimum=0),
    Flag("rank_by", "string", "The validation metric that settings are compared by.",
         default_text="best_metric, else the task's own"),
    Flag("keep_models", "choice", "Which trials keep their model; best is one a task and model.",
         default_text="best, and those that earlier runs kept", choices=("best", "all", "none")),
    Flag("dry_run", "boolean", "Check and list the trials, estimate their cost, and stop.",
         default=False),
))
# fmt: on

# Scores under different values of these are not comparable: the task or the model differs.
CROSSED = (
    *("task_name", "tfds_name", "data_dir", "tfds_data_dir", "train_dataset_path"),
    *("eval_dataset_path", "label_column", "problem_type"),
    *("initial_checkpoint", "bert_config_file"),
)
_REFUSED = {
    "overwrite": "a sweep does only what its directory lacks. To start again, delete that",
    "model_export_path": "all trials would write to it. Use --export_formats=saved_model",
    "predict_checkpoint_path": "every trial trains. Use --initial_checkpoint",
    **dict.fromkeys(
        ("coordinator_address", "num_processes", "process_id"),
        "a trial is one process. Start the same sweep on each host",
    ),
}
_SWEPT = -1  # the source of swept values, which override a conflicting flag from any other source


@dataclass(frozen=True)
class Range:
    """The value of a flag that is swept as LOW..HIGH."""

    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.low}..{self.high}"


@dataclass(frozen=True)
class Request:
    """What the user asked of a sweep. The fields from `design` to `dry_run` are its flags."""

    base: dict[str, Given]  # the flags of train
    axes: dict[str, list[Given]]  # the values of each swept flag, apart from the seed
    seeds: list[Given]
    job_dir: str
    num_cores: int  # of all trials together; 0 is all
    design: str
    max_trials: int | None
    max_minutes: float | None
    cores_per_trial: int
    rank_by: str | None
    keep_models: str | None
    dry_run: bool
    defaults: dict[str, str] = field(default_factory=current_defaults)  # that the sweep began with

    @property
    def is_search(self) -> bool:
        """Whether the design is the adaptive search."""
        return self.design == "adaptive"


def parse_request(argv: Sequence[str]) -> Request:
    """Parse the command line. It need not describe a whole job until swept values are added."""
    others = [entry.flag for entry in foreign.FOREIGN_FLAGS.values()]
    shown = [flag for name, flag in TRAIN_FLAGS.items() if name not in _REFUSED]
    answer_help(argv, "sweep", _SUMMARY, [*FLAGS, *shown, *others])
    reader = FlagReader([*TRAIN_FLAGS.values(), *others, *FLAGS])
    reader.read_words(argv)
    occurrences = reader.result()
    last = {name: items[-1] for name, items in occurrences.items()}
    foreign.check_foreign({flag.name: last[flag.name] for flag in others if flag.name in last})
    options: dict[str, Any] = {
        f.name: last[f.name].value if f.name in last else f.default for f in FLAGS
    }
    base = {name: item for name, item in last.items() if name in TRAIN_FLAGS}
    for name, reason in _REFUSED.items():
        if name in base and base[name].value:
            raise InputError(f"{base[name]} does not apply to a sweep: {reason}.")
    if "job_dir" not in base or not base["job_dir"].value:
        raise InputError("--job-dir is required: it names the folder for the trials and results.")

    axes = _axes(occurrences.get("sweep", []), base, options["design"])
    seeds = _seeds(axes.pop("seed", None), last)
    budgets = [last[name] for name in ("max_trials", "max_minutes") if options[name]]
    if options["design"] == "adaptive":
        options["max_trials"] = options["max_trials"] if budgets else _DEFAULT_TRIALS
    elif budgets:
        raise InputError(f"{budgets[0]} is the budget of a search. Add --design=adaptive.")
    elif (
        not axes
        and len(seeds) == 1
        and "sweep" not in occurrences
        and "num_seeds" not in occurrences
    ):
        raise InputError(
            "There is nothing to vary. Give --sweep=FLAG=V1,V2, such as "
            "--sweep=learning_rate=2e-5,5e-5, or --num_seeds, or --design=adaptive."
        )
    if "num_cores" in axes and options["cores_per_trial"]:
        raise InputError("--sweep=num_cores and --cores_per_trial disagree. Remove one.")
    cores = base.pop("num_cores").value if "num_cores" in base else 0
    del options["sweep"], options["num_seeds"]
    return Request(base, axes, seeds, base["job_dir"].value, cores, **options)


def _axes(
    sweeps: Sequence[Given], base: Mapping[str, Given], design: str
) -> dict[str, list[Given]]:
    axes = {}
    for name, item in {_flag_of(item).name: item for item in sweeps}.items():
        flag, plain = TRAIN_FLAGS[name], base.get(name)
        is_range = flag.kind in NUMERIC and ".." in item.text
        values = [_range(flag, item)] if is_range else _values(flag, item)
        # Otherwise the plain flag has a use beside the sweep: the centre, or the sweep's cores.
        conflicts = name != "num_cores" and (
            design != "one_at_a_time" or name in (*CROSSED, "seed")
        )
        if (
            values
            and conflicts
            and plain
            and plain.order > item.order
            and plain.source != item.source
        ):
            log.info("%s replaces %s.", plain, item)
        elif is_range and design != "adaptive":
            raise InputError(f"{item} is a range. Add --design=adaptive, or list the values.")
        elif values:
            axes[name] = values
    return axes


def _flag_of(item: Given) -> Flag:
    spelling, sign, _ = item.text.partition("=")
    name = spelling.strip().lstrip("-").replace("-", "_")
    known = {alias: flag for flag in TRAIN_FLAGS.values() for alias in (flag.name, *flag.aliases)}
    if not sign:
        raise InputError(f"{item} names no values. Write --sweep=FLAG=V1,V2.")
    if name not in known:
        hint = suggest(name, known, prefix="")
        raise InputError(f"{item}: {spelling!r} is not a flag of train. {hint}")
    flag = known[name]
    if flag.topic == "job" or flag.name in _REFUSED:
        raise InputError(f"{item}: {flag.option} cannot be swept. Remove it.")
    return flag


def _values(flag: Flag, item: Given) -> list[Given]:
    try:
        texts = next(csv.reader([item.text.partition("=")[2]], skipinitialspace=True))
    except csv.Error:
        raise InputError(f"{item} is not a comma list. Write --sweep=FLAG=V1,V2.") from None
    values: dict[Any, Given] = {}
    for text in map(str.strip, texts):
        try:
            given = swept(flag, text)
        except ValueError as error:
            raise InputError(f"{item}: {text!r} is not allowed: {error}.") from None
        if flag.name == "num_cores" and not given.value:
            raise InputError(f"{item}: a trial needs at least 1 core. Remove the 0.")
        values.setdefault(given.value, replace(given, where=item.where, order=_LAST + item.order))
    return list(values.values())


def _range(flag: Flag, item: Given) -> Given:
    if flag.name == "seed" or flag.topic == "cores":
        raise InputError(f"{item}: {flag.option} takes no range. List the values.")
    text = item.text.partition("=")[2]
    try:
        low, high = (flag.read(end.strip()) for end in text.split("..", 1))
    except ValueError as error:
        raise InputError(f"{item}: an end of LOW..HIGH is not allowed: {error}.") from None
    if low is None or high is None or low >= high or "..." in text:
        raise InputError(f"{item} is not a range. Write LOW..HIGH, with the lower end first.")
    return Given(flag, item.spelling, item.text, Range(low, high), item.where, _SWEPT, _LAST)


_LAST = 10**9


def swept(flag: Flag, text: str) -> Given:
    """Return `text` as a swept value of `flag`, which overrides every plain flag."""
    return Given(flag, f"sweep={flag.name}", text, flag.read(text), "", _SWEPT, _LAST)


def _seeds(listed: list[Given] | None, last: Mapping[str, Given]) -> list[Given]:
    count = last.get("num_seeds")
    if listed and (count is None or count.order < listed[0].order - _LAST):
        return listed
    if listed:
        log.info("%s replaces --sweep=seed.", count)
    flag = TRAIN_FLAGS["seed"]
    first = last["seed"].value if "seed" in last else flag.default
    try:
        return [swept(flag, str(first + i)) for i in range(count.value if count else 1)]
    except ValueError:
        raise InputError(f"--seed={first} leaves no room for {count}. Lower it.") from None
