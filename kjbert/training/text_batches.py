"""The batches of a sentence encoder: the queries of some rows, and their documents."""

from functools import lru_cache
from typing import Any

import numpy as np

from kjbert.data.examples import JobData
from kjbert.model.spec import Architecture
from kjbert.tasks.embedding import Embedding
from kjbert.tasks.search.corpus import Query
from kjbert.tasks.search.losses import BatchPairs
from kjbert.training.batches import Batches, BatchLayout
from kjbert.training.schedule import shuffled

# A batch that needs several micro-batches gets none larger than this many rows, so that a batch of
# any size needs about the memory of one of 32.
_MICRO_BATCH_ROWS = 40


class TextBatches(Batches):
    """Shows every training row once an epoch. The examples of a batch are its different texts.

    The other `arguments` are those of `Batches`, whose examples are `data.training_examples`.
    """

    def __init__(self, data: JobData, *arguments: Any) -> None:
        assert data.train is not None and isinstance(data.task, Embedding)
        self._rows, self._mined_drawn = data.train.truth, data.task.hard_negatives or 0
        # The rows' queries come first among the examples, and then the documents in use.
        documents = data.training_documents.tolist()
        self._example_of = {index: n for n, index in enumerate(documents, len(self._rows))}
        self._shuffled = lru_cache(2)(shuffled)
        super().__init__(*arguments)

    def indices(self, step: int) -> np.ndarray:
        """Return each query of `step`, followed by those of its documents that are new."""
        texts = (index for row in self._draw(step) for index in row)
        return np.fromiter(dict.fromkeys(texts), int)

    def pairs(self, step: int) -> BatchPairs:
        """Say how the texts of `step` belong together, when they are in order of their indices."""
        drawn = self._draw(step)
        rows: list[Query] = [self._rows[row[0]] for row in drawn]
        # Queries have the lowest indices, so all documents follow them.
        documents = sorted({index for row in drawn for index in row[1:]})
        column = {index: number for number, index in enumerate(documents)}
        masked = []
        for query in rows:
            known = (self._example_of.get(index) for index in query.ignored - {query.paired})
            masked.append([column[index] for index in known if index in column])
        return BatchPairs(
            queries=np.argsort(np.argsort([row[0] for row in drawn])),
            documents=len(rows) + np.arange(len(documents)),
            positives=np.array([column[row[1]] for row in drawn]),
            masked=masked,
            scores=None if rows[0].score is None else np.array([query.score for query in rows]),
        )

    def _draw(self, step: int) -> list[list[int]]:
        """Return the examples of each row of `step`: its query, its positive and its negatives."""
        settings = self._schedule.settings
        epoch, number = divmod(step - 1, self._schedule.steps_per_epoch)
        order, size = (
            self._shuffled(len(self._rows), settings.seed, epoch),
            settings.train_batch_size,
        )
        rng = np.random.default_rng([settings.seed, step, 1])

        def some(documents: tuple[int, ...], count: int) -> Any:
            return documents if len(documents) <= count else rng.permutation(documents)[:count]

        drawn = []
        for row in order[number * size : (number + 1) * size].tolist():
            query = self._rows[row]
            given = some(query.negatives, query.negatives_drawn)
            documents = query.paired, *given, *some(query.mined, self._mined_drawn)
            drawn.append([row, *map(self._example_of.__getitem__, documents)])
        return drawn

    def _plan(self, architecture: Architecture, engine: str, devices: int) -> BatchLayout:
        schedule, size = self._schedule, self._schedule.settings.train_batch_size
        last = -(-schedule.total // schedule.steps_per_epoch) * schedule.steps_per_epoch
        batches = [self._lengths[self.indices(step)] for step in range(1, last + 1)]
        tokens = max(int(lengths.sum()) for lengths in batches)
        return BatchLayout.plan(
            architecture,
            self._task,
            engine,
            devices,
            tokens=tokens,
            examples=max(map(len, batches)),
            longest=int(self._lengths.max()),
            divided_limit=-(-tokens * _MICRO_BATCH_ROWS // min(size, len(self._rows))),
        ).fitted_to(batches)
