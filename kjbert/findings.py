"""What a user should know about a result."""

from typing import NamedTuple


class Finding(NamedTuple):
    kind: str
    message: str  # whole sentences, which end with the remedy
