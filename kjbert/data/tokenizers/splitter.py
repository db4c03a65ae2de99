"""The `Splitter` interface from text to token ids, and its implementation for tokenizer.json."""

import itertools
from array import array
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Protocol

from kjbert.errors import InputError
from kjbert.model.spec import Vocabulary
from kjbert.tasks.special_tokens import special_tokens

# Ids travel as the bytes of int32 arrays, which join and slice far faster than lists.
ID_BYTES = 4


class SpecialTokens(NamedTuple):
    """The ids around the texts. A row is `start a end`, or `start a between b end`."""

    start: bytes
    between: bytes
    end: bytes
    second_segment: int  # the segment id of `b end`


class Splitter(Protocol):
    """Splits texts into token ids, without adding special tokens or truncating."""

    marks: SpecialTokens
    unknown: int  # the id of [UNK], or -1

    def split(self, texts: Iterable[str]) -> Iterator[bytes]:
        """Yield the ids of each text. A literal "[SEP]" in a text is split like any other word."""

    def with_spans(self, text: str) -> tuple[bytes, list[tuple[int, int]]]:
        """Return the ids of `text`, and each token's start and end in characters."""


_TEXTS_AT_ONCE = 512


class LibrarySplitter:
    """A `Splitter` that uses the tokenizers library, for all but Google's plain WordPiece."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        import tokenizers

        if not tokenizers.__version__.startswith("0."):
            raise InputError(
                f"This model needs tokenizers below 1.0, and {tokenizers.__version__} is "
                "installed. Install kjbert again (in a checkout, run launch/setup.sh)."
            )
        try:
            self._library = library = tokenizers.Tokenizer.from_str(vocabulary.rules or "")
            probe = library.encode("a", "b")
        except Exception as error:  # it raises no narrower class
            raise InputError(
                f"The model's tokenizer cannot be read ({error}). Copy the model again."
            ) from None
        library.encode_special_tokens = True  # as text
        ids = array("i", probe.ids).tobytes()
        a, b = ([i for i, owner in enumerate(probe.sequence_ids) if owner == n] for n in (0, 1))
        if not (a and b and a[0]):
            raise InputError(
                "The model's tokenizer puts no token such as [CLS] before a text, and the head "
                "reads that token. Add a post_processor to its tokenizer.json."
            )
        spans = (0, a[0]), (a[-1] + 1, b[0]), (b[-1] + 1, len(probe))
        start, between, end = (ids[i * ID_BYTES : j * ID_BYTES] for i, j in spans)
        self.marks = SpecialTokens(start, between, end, probe.type_ids[b[0]])
        unknown = special_tokens(vocabulary.tokens).get("unk_token")
        self.unknown = vocabulary.tokens.index(unknown) if unknown else -1

    def split(self, texts: Iterable[str]) -> Iterator[bytes]:
        rest = map(_encodable, texts)
        while batch := list(itertools.islice(rest, _TEXTS_AT_ONCE)):
            for encoding in self._library.encode_batch_fast(batch, add_special_tokens=False):
                yield array("i", encoding.ids).tobytes()

    def with_spans(self, text: str) -> tuple[bytes, list[tuple[int, int]]]:
        encoding = self._library.encode(_encodable(text), add_special_tokens=False)
        # Some tokenizers count the space before a word as part of its first token.
        spans = [(b - len(text[a:b].lstrip() or text[a:b]), b) for a, b in encoding.offsets]
        return array("i", encoding.ids).tobytes(), spans


def _encodable(text: str) -> str:
    """Replace lone surrogates, which JSON can hold and the library refuses."""
    return text.encode(errors="replace").decode()
