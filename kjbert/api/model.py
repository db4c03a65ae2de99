"""A model that is loaded in Python, to predict, evaluate, embed and search with."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from kjbert.api.arguments import (
    GivenPath,
    check_keywords,
    data_settings,
    data_source,
    rows_of_texts,
)
from kjbert.config import model_flags
from kjbert.config.settings import CoreSettings, ModelSettings
from kjbert.data.annotations import line_is
from kjbert.data.checks.given_texts import text_rows
from kjbert.data.corpus import TableOptions, list_documents, read_documents
from kjbert.data.tables.formats.in_memory import is_table
from kjbert.errors import InputError, renaming
from kjbert.inference.embedding import Embedder
from kjbert.inference.predictor import Predictor, open_model
from kjbert.inference.search import CorpusVectors, check_encoder, check_options, check_reranker
from kjbert.inference.selection import Selection
from kjbert.inference.zero_shot.classes import read_classes
from kjbert.inference.zero_shot.classifier import ZeroShotClassifier, check_sentence_encoder
from kjbert.jobs.quality.quantization_check import report_precision
from kjbert.task_flags import PREDICTION_FLAGS
from kjbert.tasks.embedding import Embedding
from kjbert.tasks.ranking import Ranking

_SINGLE_TEXTS = Embedding(num_texts=1)


def load(
    path: GivenPath,
    *,
    num_cores: int = 0,
    num_devices: int = 0,
    precision: Literal["float32", "int16", "int8"] = "float32",
    max_seq_length: int | None = None,
) -> "Model":
    """Open a job directory, a model's folder or a Hugging Face name as a `Model`.

    With `num_cores` or `num_devices` at 0, kjbert chooses that number. Texts are cut at
    `max_seq_length` tokens, or by default at the model's own length.
    """
    length = data_settings({"max_seq_length": max_seq_length}).max_seq_length
    for name, value in (("num_cores", num_cores), ("num_devices", num_devices)):
        if not isinstance(value, int) or value < 0:
            raise InputError(f"{name}={value!r}, but it must be a whole number, 0 or more.")
    cores = CoreSettings(num_cores=num_cores, num_devices=num_devices)
    path = os.path.expanduser(path)
    with renaming({"initial_checkpoint": "path"}):
        source = open_model(ModelSettings(initial_checkpoint=path))
    embedding, task = source.own_embedding, source.head_task
    if task is None or not source.head_trained:
        task = embedding
    if length:
        task = replace(task, max_seq_length=length)
        embedding = replace(embedding, max_seq_length=length)
    with renaming({"max_seq_length": "max_seq_length"}):
        predictor = Predictor.of(source, task, cores, precision)
    if source.head_trained:
        report_precision(path, predictor)
    return Model(predictor, embedding, source.is_sentence_encoder)


class Model:
    """A model from `kjbert.load`, to predict, evaluate, embed and search with in any thread."""

    def __init__(self, predictor: Predictor, embedding: Embedding, is_encoder: bool) -> None:
        self._is_sentence_encoder = is_encoder
        self._predictor, self._embedding = predictor, embedding
        self._embedders: dict[tuple[Embedding, str], Embedder] = {}

    @property
    def labels(self) -> list[str]:
        """The label names in the order of the logits. A regression has none."""
        return list(self._predictor.task.labels)

    @property
    def thresholds(self) -> list[float] | None:
        """For each of `labels`, the probability above which a multi-label model chooses it.

        It is None for every other kind of model.
        """
        return self._predictor.task.decision_thresholds

    def warm_up(self) -> None:
        """Prepare the weights now, so that no later prediction waits for that."""
        predictor = self._predictor
        if not predictor.task.has_head:
            self.embed(["a"])
        else:
            example = predictor.encode([("a",) * (predictor.task.num_texts or 1)]).examples
            predictor.logits(example)
            predictor.outputs(example)

    def predict(
        self,
        texts: Iterable[Any],
        *,
        top_k: int | None = None,
        min_confidence: float | None = None,
        max_unfamiliarity: float | None = None,
        labels: Iterable[str] | Mapping[Any, str] | GivenPath | None = None,
        explain: bool = False,
        **flags: Any,
    ) -> list[dict[str, Any]]:
        """Return a dict for each text or pair: the line that `kjbert predict` writes as JSONL.

        A sentence encoder sorts the texts into `labels`, which are names, or descriptions by name.
        `explain` adds the words that mattered most. Other keywords are the task's own flags, such
        as `max_answer_length`.
        """
        predictor, zero_shot = self._predictor, None
        if labels is not None:
            with renaming({"labels": "labels"}):
                check_sentence_encoder(self._is_sentence_encoder)
                zero_shot = ZeroShotClassifier(predictor, read_classes(labels))
        classifier = zero_shot or predictor
        if flags:
            own = (name for name in predictor.task.flag_names if name in PREDICTION_FLAGS)
            known = (*(flag.name for flag in model_flags.SELECTION), "labels", "explain", *own)
            check_keywords("predict", flags, known)
            flags = dict(data_settings(flags).task_flags)
        selection = Selection.of(classifier.task, top_k, min_confidence, flags)
        selection = selection.for_model(predictor, max_unfamiliarity)
        if explain:
            selection = selection.explaining(classifier)
        rows = rows_of_texts(texts, classifier.task, "predict")
        if zero_shot:
            zero_shot.fit(rows)
        return selection.predict(classifier, rows)

    def predict_proba(self, texts: Iterable[Any]) -> np.ndarray:
        """Return the probabilities as [texts, labels], in the order of `labels`."""
        predictor, task = self._predictor, self._predictor.task
        task.check_predicts()
        if not task.has_probabilities:
            raise InputError(
                f"This model predicts {task.description}, which has no probability for each "
                "label. Call predict."
            )
        examples = predictor.tokenizer.encode(rows_of_texts(texts, task, "predict_proba")).examples
        return task.probabilities(predictor.logits(examples))

    def evaluate(
        self,
        data: Any,
        labels: Any = None,
        *,
        against: "Model | GivenPath | None" = None,
        **flags: Any,
    ) -> dict[str, Any]:
        """Score a table, a path, or texts and their `labels`, and return the metrics by name.

        With an older `Model` or its path to compare `against`, the result also has `difference`.
        The other keywords are the flags that say how a table is read, such as `label_column`.
        """
        task = self._predictor.task
        own = Ranking.flag_names if Ranking().shares_head_with(task) else task.flag_names
        own = tuple(name for name in own if name != "hard_negatives")
        check_keywords("evaluate", flags, (*model_flags.TABLE_READING, *own))
        if isinstance(labels, str):
            raise InputError(
                f"labels is one string. To name a column, pass label_column={labels!r}."
            )
        if labels is not None:
            for name in flags.keys() & {"text_columns", "label_column"}:
                raise InputError(f"{name} has no use beside labels. Leave one out.")
            texts = zip(*rows_of_texts(data, task, "evaluate"), strict=False)
            columns = dict(zip(("text", "text_pair"), texts, strict=False))
            data = columns | {"label": labels}
            flags |= {"text_columns": list(columns), "label_column": "label"}
        elif not (is_table(data) or isinstance(data, str | os.PathLike | Iterator)):
            if line_is(task.problem_type) != "text":
                raise InputError("evaluate takes a table with labels, a path, or texts and labels.")
            data = {"text": [text for text, *_ in text_rows(data, task, "evaluate")]}
        given = replace(
            data_settings(flags), eval_dataset_path=data_source("data", data), data_dir=None
        )
        from kjbert.jobs.evaluation import scores_of

        with renaming({"eval_dataset_path": "data", "against": "against"}):
            return scores_of(self._predictor, given, self._old_model(against))

    def _old_model(self, against: "Model | GivenPath | None") -> tuple[str, Predictor] | None:
        if against is None:
            return None
        if isinstance(against, Model):
            return "the old model", against._predictor
        if not isinstance(against, str | os.PathLike):
            raise InputError("against takes a model from kjbert.load, or the path of one.")
        precision: Any = self._predictor.precision
        return os.fspath(against), load(against, precision=precision)._predictor

    def embed(
        self,
        texts: Iterable[Any],
        *,
        prompt: str | None = None,
        pooling: Literal["mean", "cls"] | None = None,
        normalize: bool | None = None,
    ) -> np.ndarray:
        """Return float32 vectors as [texts, width]. An option left None is the model's own.

        `prompt` is a name of the model's, such as "query" or "document", or else a prefix.
        """
        task = replace(self._embedding, encoder=self._embedding.encoder.changed(pooling, normalize))
        key = task, task.encoder.prefix(prompt)
        if key not in self._embedders:
            self._embedders[key] = Embedder(self._predictor, *key)
        return self._embedders[key].embed(rows_of_texts(texts, task, "embed"))

    def index(
        self,
        corpus: Any,
        *,
        text_columns: str | Sequence[str] | None = None,
        id_column: str | None = None,
        keep_columns: str | Sequence[str] = (),
        query_prompt: str | None = None,
        document_prompt: str | None = None,
    ) -> "Index":
        """Embed a corpus once, for any number of searches.

        `corpus` is a list of texts, whose ids are their indices, or a table or a path. The keywords
        are the flags of `kjbert search`.
        """
        with renaming({"reranker": "reranker"}):
            check_encoder(self._predictor.task)
        encoder = self._embedding.encoder.changed().with_prompts(query_prompt, document_prompt)
        texts, kept = (
            (names,) if isinstance(names, str) else tuple(names or ())
            for names in (text_columns, keep_columns)
        )
        options = TableOptions(texts, id_column, kept)
        if is_table(corpus) or isinstance(corpus, str | os.PathLike):
            documents = read_documents(data_source("corpus", corpus), options)
        elif options != TableOptions():
            raise InputError("corpus is a list of texts, which has no columns. Name none.")
        else:
            documents = list_documents([t for (t,) in text_rows(corpus, _SINGLE_TEXTS, "corpus")])
        task = replace(self._embedding, encoder=encoder)
        return Index(CorpusVectors(self._predictor, task, documents))

    def search(
        self,
        queries: Iterable[str],
        corpus: Any,
        *,
        top_k: int = 10,
        reranker: "Model | GivenPath | None" = None,
        rerank_depth: int | None = None,
        **flags: Any,
    ) -> list[list[dict[str, Any]]]:
        """Return the best documents for each query, as `index(corpus, **flags).search` does."""
        texts, predictor = _search_request(queries, top_k, reranker, rerank_depth)
        vectors = self.index(corpus, **flags)._vectors
        return list(vectors.search(texts, top_k, predictor, rerank_depth))


class Index:
    """A corpus with its vectors in memory, from `Model.index`. Threads may share it."""

    def __init__(self, vectors: CorpusVectors) -> None:
        self._vectors = vectors

    def search(
        self,
        queries: Iterable[str],
        *,
        top_k: int = 10,
        reranker: "Model | GivenPath | None" = None,
        rerank_depth: int | None = None,
    ) -> list[list[dict[str, Any]]]:
        """Return the `top_k` best documents for each query: dicts of rank, id, score and text.

        A `reranker`, which is a `Model` or what `load` takes, scores the best `rerank_depth` again.
        """
        texts, predictor = _search_request(queries, top_k, reranker, rerank_depth)
        return list(self._vectors.search(texts, top_k, predictor, rerank_depth))


def _search_request(
    queries: Any, top_k: int, reranker: Model | GivenPath | None, rerank_depth: int | None
) -> tuple[list[str], Predictor | None]:
    """Check the arguments of a search, and return the queries and the reranker."""
    texts = [text for (text,) in rows_of_texts(queries, _SINGLE_TEXTS, "search")]
    model = reranker if reranker is None or isinstance(reranker, Model) else load(reranker)
    predictor = model._predictor if model else None
    with renaming({name: name for name in ("reranker", "rerank_depth")}):
        check_options(top_k, rerank_depth, reranks=bool(predictor))
        if predictor:
            check_reranker(predictor.task)
    return texts, predictor
