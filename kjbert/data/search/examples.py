"""Turns queries and documents into the examples that a search task trains on and is scored on."""

import logging
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from kjbert.data.checks.texts import token_findings
from kjbert.data.examples import Examples
from kjbert.data.search.judgments import SearchSet, text_ids, text_keys
from kjbert.data.tokenizers.prompted import PromptedTokenizer
from kjbert.data.tokenizers.tokenizer import Tokenizer
from kjbert.errors import InputError
from kjbert.findings import Finding
from kjbert.model.spec import Vocabulary
from kjbert.tasks import Task
from kjbert.tasks.embedding import Embedding
from kjbert.tasks.ranking import Ranking
from kjbert.tasks.search.corpus import Corpus, Query
from kjbert.tasks.search.metrics import DEPTH
from kjbert.tasks.search.task import SearchTask
from kjbert.tasks.tokens import object_array

log = logging.getLogger(__name__)

_MOST_NEGATIVES = 7  # of those that the data gives, for one positive in one step of an encoder
_CUT_REMEDY = "Split long documents into passages, or raise --max_seq_length if the model allows."


def sample_of_queries(task: Task, queries: Examples, tokens: int) -> Examples:
    """Return random validation queries for which a model reads about so many `tokens`.

    An encoder then searches their relevant documents and some others, in place of a larger corpus.
    """
    assert queries.documents is not None
    rng, documents = np.random.default_rng(0), queries.documents
    share = tokens / (len(queries.token_ids) + len(documents.token_ids))
    if share >= 1:
        return queries
    order = rng.permutation(len(queries))
    if isinstance(task, Ranking) or queries.truth[0].candidates is not None:
        return queries.take(order[: max(1, int(share * len(queries)))])
    size = max(2, int(share * len(documents)))
    sample = queries.take(order[: size // 2])
    pool = {index for query in sample.truth for index in query.relevant}
    pool.update(rng.permutation(len(documents))[: size // 2].tolist())
    labels = (replace(q, candidates=tuple(sorted(pool - q.ignored))) for q in sample.truth)
    return replace(sample, labels=object_array(labels))


class ExampleMaker:
    """Tokenizes the splits of one job. Splits with the same documents share their tokens."""

    def __init__(self, task: SearchTask, vocabulary: Vocabulary) -> None:
        self._task, self._vocabulary = task, vocabulary
        self._corpora: dict[int, Corpus] = {}  # by the identity of `SearchSet.documents`
        self._documents: dict[Corpus, Examples] = {}
        self.findings: list[Finding] = []  # of the first documents that were tokenized
        self._has_checked = False

    def validation(self, judged: SearchSet) -> Examples:
        """Return an example for each query, with the `documents` that are scored for it."""
        task, queries, first_pair = self._task, self._queries(judged), 0
        for number, query in enumerate(queries if isinstance(task, Ranking) else ()):
            if query.candidates is None:  # It reranks the results of BM25.
                found = self._first_stage(query) if query.relevant else []
                query = replace(query, candidates=tuple(sorted(found)))
            queries[number] = replace(query, first_pair=first_pair)
            first_pair += len(query.reranked)
        return self.tokenized(judged.name, queries)

    def tokenized(self, name: str, queries: Sequence[Query]) -> Examples:
        """Return the examples of `queries`, which may be the labels of another model's examples."""
        if isinstance(self._task, Embedding):
            return self._with_corpus(name, queries, self._task)
        pairs = [(q.text, q.corpus.texts[index]) for q in queries for index in q.reranked]
        examples = self._tokenizer().encode((query.text,) for query in queries).examples
        documents = self._encode(name, self._tokenizer(), pairs)
        return replace(examples, labels=object_array(queries), documents=documents)

    def training(self, judged: SearchSet, seed: int) -> Examples:
        """Return a reranker's labelled pairs, or an encoder's query for each of its positives."""
        queries = self._queries(judged) if judged.has_scores else self._with_negatives(judged)
        if isinstance(self._task, Embedding):
            if not judged.has_scores:
                queries = [replace(q, paired=index) for q in queries for index in q.relevant]
            return self._with_corpus(judged.name, queries, self._task)
        rng, highest = (
            np.random.default_rng(seed),
            max(max([1, *q.relevant.values()]) for q in queries),
        )
        rows: list[tuple[str, str, float]] = []
        for query in queries:
            if query.paired is not None:
                labels = {query.paired: query.score or 0.0}
            else:
                labels = dict.fromkeys([*query.negatives, *self._mined(query, rng)], 0.0)
                labels |= {index: grade / highest for index, grade in query.relevant.items()}
            rows += [(query.text, query.corpus.texts[i], label) for i, label in labels.items()]
        targets = np.array([label for _, _, label in rows], np.float32)
        if targets.min() == targets.max():
            raise InputError(
                f"{judged.name} gives a reranker no irrelevant document to learn from. Add "
                "negatives or more documents, or set --hard_negatives above 0."
            )
        examples = self._encode(judged.name, self._tokenizer(), [row[:2] for row in rows])
        return replace(examples, labels=targets)

    def _queries(self, judged: SearchSet) -> list[Query]:
        """Return the queries with their documents as indices into the corpus."""
        corpus = self._corpus(judged)
        index = {id_: number for number, id_ in enumerate(corpus.ids)}
        # A query does not find itself. BEIR knows it by its id, and a table by its text.
        own_ids = [query.id for query in judged.queries]
        own_ids = text_ids(q.text for q in judged.queries) if judged.is_table else own_ids
        reranks_negatives = judged.is_table and isinstance(self._task, Ranking)
        queries = []
        for query, own_id in zip(judged.queries, own_ids, strict=True):
            grades = {index[id_]: grade for id_, grade in query.grades.items()}
            relevant = {number: grade for number, grade in grades.items() if grade > 0}
            is_listed = judged.lists_candidates or (reranks_negatives and relevant != grades)
            ignored = frozenset({index[own_id]} - grades.keys() if own_id in index else ())
            candidates = tuple(sorted(grades)) if is_listed else None
            pair = (index[query.pair[0]], query.pair[1]) if query.pair else (None, None)
            queries.append(Query(query.text, corpus, relevant, ignored, candidates, *pair))
        return queries

    def _with_negatives(self, judged: SearchSet) -> list[Query]:
        """Return the training queries. Copies of a document count as one.

        A query ignores whatever must not be its negative: its own text, the positives of any query
        with that text, and the queries that have it as their positive.
        """
        corpus = self._corpus(judged)
        first_with_key = {key: i for i, key in reversed(list(enumerate(corpus.keys.tolist())))}
        index = dict(
            zip(corpus.ids, map(first_with_key.__getitem__, corpus.keys.tolist()), strict=True)
        )
        withheld = frozenset(index[id_] for id_ in judged.withheld)
        keys = text_keys(query.text for query in judged.queries).tolist()
        similar: dict[int, set[int]] = defaultdict(set)  # the documents, by a query's key
        for query, key in zip(judged.queries, keys, strict=True):
            itself = {first_with_key[key]} if key in first_with_key else set()
            positives = {index[id_] for id_ in query.own_documents}
            similar[key] |= positives | itself
            for positive in positives if itself else ():
                similar[int(corpus.keys[positive])] |= itself
        queries = []
        for query, key in zip(judged.queries, keys, strict=True):
            relevant = {index[id_]: query.grades[id_] for id_ in query.own_documents}
            negatives = sorted({index[id_] for id_ in query.grades} - similar[key] - withheld)
            drawn = min(math.ceil(len(negatives) / max(len(relevant), 1)), _MOST_NEGATIVES)
            row = Query(query.text, corpus, relevant, frozenset(similar[key]), withheld=withheld)
            queries.append(replace(row, negatives=tuple(negatives), negatives_drawn=drawn))
        return queries

    def _mined(self, query: Query, rng: np.random.Generator) -> list[int]:
        """Draw a reranker's hard negatives from the results that it will have to reorder."""
        assert isinstance(self._task, Ranking)
        if not (wanted := self._task.hard_negatives):
            return []
        scores = query.corpus.bm25(query.text)
        depth = max(self._task.rerank_depth, wanted)
        pool = query.usable_negatives(query.best_of(scores, DEPTH), depth)
        return rng.permutation(pool)[:wanted].tolist()

    def _first_stage(self, query: Query) -> list[int]:
        assert isinstance(self._task, Ranking)
        return query.best_of(query.corpus.bm25(query.text), self._task.rerank_depth).tolist()

    def _corpus(self, judged: SearchSet) -> Corpus:
        documents = judged.documents
        if id(documents) not in self._corpora:
            ids = sorted(documents, reverse=True)
            texts = [documents[id_] for id_ in ids]
            self._corpora[id(documents)] = Corpus(ids, texts, text_keys(texts))
        return self._corpora[id(documents)]

    def _with_corpus(self, name: str, queries: Sequence[Query], task: Embedding) -> Examples:
        corpus, encoder = queries[0].corpus, task.encoder
        if corpus not in self._documents:
            tokenizer = PromptedTokenizer(self._vocabulary, task, encoder.document_prompt)
            self._documents[corpus] = self._encode(name, tokenizer, [(t,) for t in corpus.texts])
        tokenizer = PromptedTokenizer(self._vocabulary, task, encoder.query_prompt)
        examples = tokenizer.encode((query.text,) for query in queries).examples
        return replace(examples, labels=object_array(queries), documents=self._documents[corpus])

    def _tokenizer(self) -> Tokenizer:
        return Tokenizer(self._vocabulary, self._task.max_seq_length, self._task.truncation)

    def _encode(self, name: str, tokenizer: Tokenizer, rows: Sequence[Sequence[str]]) -> Examples:
        encoded = tokenizer.encode(rows)
        tokenizer.report_truncation(f"The documents of {name}", encoded.truncated, len(rows))
        if not self._has_checked:
            self.findings = token_findings(
                f"the documents of {name}", encoded, tokenizer, _CUT_REMEDY
            )
        self._has_checked = True
        return encoded.examples
