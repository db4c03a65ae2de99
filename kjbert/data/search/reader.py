"""Decides whether a job's tables or folders are search data, and reads them if they are."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from kjbert.config.settings import DataSettings
from kjbert.data.checks.model import check_length
from kjbert.data.readers.reader import ReadRequest, Split
from kjbert.data.search import beir
from kjbert.data.search.columns import suggested_problem
from kjbert.data.search.judgments import SearchSet
from kjbert.data.search.tables import read_tables
from kjbert.data.tables.columns.choice import ColumnFlags
from kjbert.data.tables.table import Table
from kjbert.errors import InputError
from kjbert.storage import paths
from kjbert.tasks import TASKS, Task
from kjbert.tasks.embedding import Embedding
from kjbert.tasks.ranking import Ranking


@dataclass(frozen=True, kw_only=True)
class SearchSplit(Split):
    """A split of queries and documents. `data/search/load.py` turns it into examples."""

    judged: SearchSet
    validation: SearchSet | None = None  # of a BEIR folder that has a dev split


class SearchReader:
    """Reads search data for the `TableReader`. `known` is always that reader's task so far."""

    def __init__(self, request: ReadRequest) -> None:
        self._request, self._settings = request, request.settings
        self._folders: dict[str, beir.BeirFolder] = {}
        self._settled: Task | None = None

    def task_of_table(self, table: Table, known: Task | None) -> Task | None:
        """Return the search task that `table` is read for, or None if it is for another task."""
        flags = ColumnFlags.of(self._settings, True)
        may_search = not self._settings.problem_type and (known is None or _is_reranker(known))
        return self._task(known, suggested_problem(table, flags) if may_search else None)

    def task_of_folder(self, source: str, known: Task | None) -> Task:
        """Return the search task that a BEIR folder is read for."""
        if task := self._task(known, "embedding"):
            return task
        raise InputError(
            f"{source} holds queries and documents in BEIR's layout, which are only for a "
            "sentence encoder or a reranker. Set --problem_type to embedding or ranking."
        )

    def read_tables(self, name: str, tables: Iterable[Table]) -> SearchSplit:
        """Read the tables of one split."""
        flags = ColumnFlags.of(self._settings, True)
        judged = read_tables(name, tables, flags, self._settings.skip_bad_rows)
        return SearchSplit(name, None, judged=judged)

    def read_folder(self, key: str, source: str) -> SearchSplit:
        """Read the split `key`, "train" or "eval", of a BEIR folder or of a file in its qrels/."""
        settings, folder = self._settings, beir.folder_of(source)
        for flag in ("text_columns", "label_column", "id_column", "sheet"):
            if getattr(settings, flag):
                raise InputError(f"--{flag} has no effect on BEIR's layout. Leave it out.")
        splits = ["train"] if key == "train" else ["test", "dev"]
        if source == settings.train_dataset_path:  # test.tsv is left alone if dev.tsv will do
            splits.reverse()
        if not (qrels := beir.qrels_file(source, splits)):
            raise InputError(
                f"{source} has no qrels/{splits[0]}.tsv. Give the path of the file in qrels/ that "
                "you want, in place of the folder."
            )
        if folder not in self._folders:
            opened = beir.BeirFolder(folder, settings.encoding, settings.skip_bad_rows)
            self._folders[folder] = opened
        judged, validation = self._folders[folder].read(qrels), None
        holds_out = settings.validation_fraction != DataSettings.validation_fraction
        if paths.is_dir(source) and not (settings.eval_dataset_path or holds_out):
            dev = beir.qrels_file(source, ["dev"])
            validation = self._folders[folder].read(dev) if dev else None
        return SearchSplit(source, None, judged=judged, validation=validation)

    def _task(self, known: Task | None, suggested: str | None) -> Task | None:
        """Return the search task of the flags, or else of the model, or else of the data."""
        request, problem = self._request, self._settings.problem_type
        if self._settled or (known and not request.inherited):  # by an earlier split
            return self._settled
        if problem is None and known and known.searches:
            problem = known.problem_type
        elif problem is None and suggested and known:
            problem = "ranking" if _is_reranker(known) else None
        elif problem is None and suggested:
            problem = suggested if request.trains else "embedding"  # The model has no head.
        if not (problem and TASKS[problem].searches):
            return None
        if not (request.encoder or known):
            raise InputError(f"TFRecords cannot hold the data of {problem}. Train on it as it is.")
        if self._settings.truncation == "windows":
            raise InputError(
                f"--truncation=windows cannot be used for {problem}. Split long documents into "
                "passages, and leave it out."
            )
        task = self._embedding(known) if problem == "embedding" else self._ranking(known)
        length = self._settings.max_seq_length or task.max_seq_length
        check_length(length, request.architecture)
        truncation = self._settings.truncation or task.truncation.replace("windows", "head")
        task = replace(task, max_seq_length=length, truncation=truncation)
        flags = self._settings.task_flags
        self._settled = task.with_flags(
            "", (), {n: flags[n] for n in task.flag_names if n in flags}
        )
        return self._settled

    def _embedding(self, known: Task | None) -> Task:
        request = self._request
        if isinstance(known, Embedding):
            return known
        assert request.encoder
        own = request.encoder()
        # Both losses train the cosine. A classifier's columns and an earlier job's negatives go.
        return Embedding(
            encoder=replace(own.encoder, similarity="cosine") if request.trains else own.encoder,
            max_seq_length=own.max_seq_length,
            truncation=own.truncation,
            embedding_sizes=own.embedding_sizes,
        )

    def _ranking(self, known: Task | None) -> Task:
        if self._request.trains:
            positions = self._request.architecture.max_position_embeddings
            return Ranking(max_seq_length=min(Ranking.usual_length, positions))
        if isinstance(known, Ranking):
            return known
        if not (known and _is_reranker(known)):
            raise InputError(
                "--problem_type=ranking needs a model that gives a pair of texts one score. Train "
                "one, or score this model's vectors with --problem_type=embedding."
            )
        task = Ranking(max_seq_length=known.max_seq_length, truncation=known.truncation)
        return task.with_activation_of(known)


def _is_reranker(task: Task) -> bool:
    return Ranking().shares_head_with(task)
