"""Text to token ids by the tokenizers library, for all but Google's plain WordPiece."""

import itertools
from array import array
from collections.abc import Iterable, Iterator

from kjbert.data.tokenizers.splitter import ID_BYTES, Marks
from kjbert.errors import InputError
from kjbert.model.spec import Vocabulary, special_tokens

_TEXTS_AT_ONCE = 512


class LibrarySplitter:
    """See `Splitter`."""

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
        self.marks = Marks(start, between, end, probe.type_ids[b[0]])
        unknown = special_tokens(vocabulary.tokens).get("unk_token")
        self.unknown = vocabulary.tokens.index(unknown) if unknown else -1

    def split(self, texts: Iterable[str]) -> Iterator[bytes]:
        rest = map(_encodable, texts)
        while some := list(itertools.islice(rest, _TEXTS_AT_ONCE)):
            for encoding in self._library.encode_batch_fast(some, add_special_tokens=False):
                yield array("i", encoding.ids).tobytes()

    def with_spans(self, text: str) -> tuple[bytes, list[tuple[int, int]]]:
        encoding = self._library.encode(_encodable(text), add_special_tokens=False)
        return array("i", encoding.ids).tobytes(), encoding.offsets


def _encodable(text: str) -> str:
    """The library refuses a lone surrogate, which JSON can hold."""
    return text.encode(errors="replace").decode()
