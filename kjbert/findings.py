"""The type of the warnings that metrics.json and the report give about a result."""

from typing import NamedTuple


class Finding(NamedTuple):
    """Something that a user should know about a result, such as that the data leaks."""

    kind: str  # a fixed name for programs, such as "guessed_column"
    message: str  # whole sentences, which end with the remedy
