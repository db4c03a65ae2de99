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
# fmt: on


TASK_FLAGS = {flag.name: flag for flag in flags_of(QuestionAnsweringFlags())}
