"""Parses the flags of `sweep` into a base job and the values to vary."""

import csv
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from kjbert.config import foreign
from kjbert.config.defaults import current_defaults
from kjbert.config.reader import FlagReader, Given, Occurrences
from kjbert.config.suggestions import suggest
from kjbert.config.table import TRAIN_FLAGS
from kjbert.config.usage import answer_help
from kjbert.errors import InputError
from kjbert.flag import NUMERIC, Flag, flag_field, flags_of

log = logging.getLogger(__name__)

_SUMMARY = (
    "Train with several values of some flags, over several seeds, and compare the results. It "
    "takes the flags of train, as in --flagfile=rte.flags --sweep=learning_rate=2e-5,5e-5. Here "
    "--num_cores is for all trials together."
)
_MAX_SEARCH_TRIALS, _DEFAULT_TRIALS = 1000, 20

# The flags that choose a task or a model. Each combination of them gets the whole design, and a
# ranking of its own.
CROSSED = (
    *("task_name", "tfds_name", "data_dir", "tfds_data_dir", "train_dataset_path"),
    *("eval_dataset_path", "label_column", "problem_type"),
    *("initial_checkpoint", "bert_config_file"),
)
_REFUSED = {
    "overwrite": "a sweep does only what its directory lacks. To start again, delete that",
    "model_export_path": "all trials would write to it. Use --export_formats=saved_model",
    "predict_checkpoint_path": "every trial trains. Use --initial_checkpoint",
}
# The `source` and `order` of swept values, so that they override any flag that they conflict with.
_SWEPT, _LAST = -1, 10**9


@dataclass(frozen=True)
class Range:
    """The value of a flag that is swept as LOW..HIGH."""

    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.low}..{self.high}"


@dataclass(frozen=True)
class Request:
    """What the user asked of a sweep: the base job, the values to vary, and the sweep's flags."""

    base: dict[str, Given]  # the flags of train
    axes: dict[str, list[Given]]  # the values of each swept flag, apart from the seed
    seeds: list[Given]
    job_dir: str
    num_cores: int  # of all trials together; 0 is all
    defaults: dict[str, str] = field(default_factory=current_defaults)  # that the sweep began with
    # fmt: off
    design: str = flag_field("sweep", "choice", "grid",
        "Every combination; one flag at a time with the others as given; or a search that goes by "
        "the scores so far and stops bad trials early, which without --sweep is of the rate, batch "
        "size and epochs. Tasks and models are always crossed with it.",
        choices=("grid", "one_at_a_time", "adaptive"))
    max_trials: int | None = flag_field("sweep", "integer", None,
        "The settings that an adaptive search tries for each task and model.", minimum=1,
        maximum=_MAX_SEARCH_TRIALS, default_text=f"{_DEFAULT_TRIALS}, unless max_minutes is given")
    max_minutes: float | None = flag_field("sweep", "float", None, "An adaptive search tries no "
        "new setting after this time, which counts its earlier runs too.", above=0)
    cores_per_trial: int = flag_field("sweep", "integer", 0,
        "0 is one, or more where memory or the number of trials would leave cores idle.", minimum=0)
    rank_by: str | None = flag_field("sweep", "string", None, "The validation metric that settings "
        "are compared by.", default_text="best_metric, else the task's own")
    keep_models: str | None = flag_field("sweep", "choice", None,
        "Which trials keep their model; best is one a task and model.",
        default_text="best, and those that earlier runs kept", choices=("best", "all", "none"))
    dry_run: bool = flag_field("sweep", "boolean", False,
        "Check and list the trials, estimate their cost, and stop.")
    # fmt: on

    @property
    def is_search(self) -> bool:
        """Whether the design is the adaptive search."""
        return self.design == "adaptive"

    @property
    def search_limit(self) -> int:
        """The most settings that a search may try for each task and model."""
        return self.max_trials or (_MAX_SEARCH_TRIALS if self.max_minutes else _DEFAULT_TRIALS)


# fmt: off
FLAGS = (
    Flag("sweep", "string", "FLAG=V1,V2: the values to try; in an adaptive search also "
         "FLAG=LOW..HIGH. A later one for the same flag replaces it, and FLAG= drops it.",
         topic="sweep", repeatable=True),
    Flag("num_seeds", "integer", "Trials of each setting, with seeds from --seed up. An adaptive "
         "search gives the further seeds to its best settings only.",
         topic="sweep", default=1, minimum=1, maximum=1000),
    *flags_of(Request),
)
# fmt: on


def parse_request(argv: Sequence[str]) -> Request:
    """Parse the command line. It need not describe a whole job until swept values are added."""
    shown = [flag for name, flag in TRAIN_FLAGS.items() if name not in _REFUSED]
    answer_help(argv, "sweep", _SUMMARY, [*FLAGS, *shown, *foreign.FLAGS])
    occurrences = FlagReader([*TRAIN_FLAGS.values(), *foreign.FLAGS, *FLAGS]).read_words(argv)
    foreign.check_foreign(occurrences)
    return request_of(occurrences)


def request_of(occurrences: Occurrences) -> Request:
    """Return the sweep that some flags describe. Only those of `sweep` and `train` are read."""
    last = {name: items[-1] for name, items in occurrences.items()}
    options = {flag.name: last[flag.name].value for flag in flags_of(Request) if flag.name in last}
    base = {name: item for name, item in last.items() if name in TRAIN_FLAGS}
    for name, reason in _REFUSED.items():
        if name in base and base[name].value:
            raise InputError(f"{base[name]} does not apply to a sweep: {reason}.")
    if "job_dir" not in base or not base["job_dir"].value:
        raise InputError("--job-dir is required: it names the folder for the trials and results.")

    design = options.get("design", Request.design)
    axes = _axes(occurrences.get("sweep", []), base, design)
    seeds = _seeds(axes.pop("seed", None), last)
    budgets = [last[name] for name in ("max_trials", "max_minutes") if options.get(name)]
    if design != "adaptive" and budgets:
        raise InputError(f"{budgets[0]} is the budget of a search. Add --design=adaptive.")
    if design != "adaptive" and "sweep" not in last and "num_seeds" not in last:
        raise InputError(
            "There is nothing to vary. Give --sweep=FLAG=V1,V2, such as "
            "--sweep=learning_rate=2e-5,5e-5, or --num_seeds, or --design=adaptive."
        )
    if "num_cores" in axes and options.get("cores_per_trial"):
        raise InputError("--sweep=num_cores and --cores_per_trial disagree. Remove one.")
    cores = base.pop("num_cores").value if "num_cores" in base else 0
    return Request(base, axes, seeds, base["job_dir"].value, cores, **options)


def _axes(
    sweeps: Sequence[Given], base: Mapping[str, Given], design: str
) -> dict[str, list[Given]]:
    """Return the values of each swept flag, unless a later plain flag replaces its --sweep."""
    axes = {}
    for name, item in {_flag_of(item).name: item for item in sweeps}.items():
        flag, plain = TRAIN_FLAGS[name], base.get(name)
        is_range = flag.kind in NUMERIC and ".." in item.text
        values = [_range(flag, item)] if is_range else _values(flag, item)
        # A plain flag may have a use beside its sweep: as the centre, or as all trials' cores.
        is_centre = design == "one_at_a_time" and name not in (*CROSSED, "seed")
        comes_later = plain and plain.order > item.order and plain.source != item.source
        if values and comes_later and not is_centre and name != "num_cores":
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


def swept(flag: Flag, text: str) -> Given:
    """Return `text` as a swept value of `flag`, which overrides every plain flag."""
    return Given(flag, f"sweep={flag.name}", text, flag.read(text), "", _SWEPT, _LAST)


def _seeds(listed: list[Given] | None, last: Mapping[str, Given]) -> list[Given]:
    """Return the seeds: from --sweep=seed (`listed`) or from --num_seeds, whichever came later."""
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
