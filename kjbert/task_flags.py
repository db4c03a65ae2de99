"""The flags that only one task takes. That task subclasses their class, and its model stores them.

They stand outside `tasks/` because that package loads NumPy, which `--help` must not wait for.
"""

from dataclasses import dataclass

from kjbert.flag import flag_field, flags_of


# fmt: off
@dataclass(frozen=True)
class QuestionAnsweringFlags:
    """How a context is cut into windows, and how an answer is chosen."""

    doc_stride: int = flag_field("tasks", "integer", 128,
        "The step, in tokens, between the windows of a question's context.", minimum=1)
    max_query_length: int = flag_field("tasks", "integer", 64,
        "The most tokens of a question, and at most half of max_seq_length.", minimum=1)
    max_answer_length: int = flag_field("tasks", "integer", 30,
        "The most tokens of a predicted answer.", minimum=1)
    n_best_size: int = flag_field("tasks", "integer", 20,
        "How many answers to each question nbest_predictions.json lists.", minimum=1, maximum=200)
    version_2_with_negative: bool = flag_field("tasks", "boolean", False,
        "Allow a question to have no answer.", default_text="detected")
    null_score_diff_threshold: float = flag_field("tasks", "float", 0.0,
        "Predict no answer if its score exceeds that of the best span by more than this.")


@dataclass(frozen=True)
class SearchFlags:
    """How a sentence encoder or a reranker gets its negatives."""

    hard_negatives: int | None = flag_field("tasks", "integer", None,
        "Negatives to mine for each query: an encoder's with the starting model, and a reranker's "
        "with BM25.", minimum=0, maximum=100,
        default_text="where the data has no negatives, 4 for a reranker and 1 for an encoder on "
        "BEIR's layout; else 0")


@dataclass(frozen=True)
class EmbeddingFlags(SearchFlags):
    """What a sentence encoder is trained and scored with."""

    embedding_sizes: tuple[str, ...] = flag_field("tasks", "list", (),
        "Widths at which an encoder's vectors must still work when they are cut short.",
        default_text="the model's own")
    query_prompt: str | None = flag_field("tasks", "string", None,
        "The prefix that an encoder puts before a query.", default_text="the model's own")
    document_prompt: str | None = flag_field("tasks", "string", None,
        "The prefix that an encoder puts before a document.", default_text="the model's own")


@dataclass(frozen=True)
class RankingFlags(SearchFlags):
    """What a reranker is trained and scored with."""

    rerank_depth: int = flag_field("tasks", "integer", 30,
        "How many of a query's first results a reranker reorders.", minimum=1, maximum=1000)
# fmt: on


# Those that change a model's predictions, and so belong to `predict` and `serve` too.
PREDICTION_FLAGS = tuple(flag.name for flag in flags_of(QuestionAnsweringFlags()))
TASK_FLAGS = {
    flag.name: flag
    for flags in (QuestionAnsweringFlags(), EmbeddingFlags(), RankingFlags())
    for flag in flags_of(flags)
}
