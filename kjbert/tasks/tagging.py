"""A tag for each word: entities, or parts of speech. A word's first piece carries its tag."""

import functools
import itertools
import logging
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from kjbert.errors import InputError
from kjbert.spreadsheet import as_text
from kjbert.tasks import entities
from kjbert.tasks.entities import OUTSIDE, WORDS, Entity, parsed
from kjbert.tasks.review import MOST_MISTAKES, Marked, Review, Tallies, largest
from kjbert.tasks.sentences import line_starts, merge_segments, sentence_starts
from kjbert.tasks.task import CONFIDENCE, TEST_RESULTS, Array, Task, finite, log_softmax, rounded
from kjbert.tasks.tokens import (
    COUNTED,
    UNREAD,
    Laid,
    Passage,
    Pieces,
    TokenTask,
    Window,
    best_windows,
    object_array,
    window_starts,
)
from kjbert.wording import count, listing, shorten

log = logging.getLogger(__name__)

MOST_TAGS = 1000
_OVERLAP = 64  # of two windows, unless that is over a quarter of one
# Outcomes go on with the words that are right, then hold the first entities that only one of the
# truth and the model has, and end in the tallies of each type.
_RIGHT, _LISTED = COUNTED + 1, 16
_TALLIES = _RIGHT + 1 + _LISTED
_DIGITS = (2, 1 << 21, 1 << 16, 1 << 14)  # of a listed entity: if claimed, first word, size, type
# A stretch of more characters without a sentence's end, such as a table, is not one sentence. A
# model that was trained on sentences reads it in windows of about a sentence's length.
_LONGEST_SENTENCE, _SENTENCE_TOKENS = 320, 32
_DOCUMENT_SHARE = 0.1  # of the training rows: if more are documents, the model learns documents
_AROUND = 25  # words that a report shows before and after a mistake


class Words(str):
    """A text that came as a list of words. They are joined by spaces."""

    words: Sequence[str]

    def __new__(cls, words: Sequence[str]) -> Self:
        text = super().__new__(cls, " ".join(words))
        text.words = words
        return text

    def __getnewargs__(self) -> Any:
        return (self.words,)


@dataclass(frozen=True, eq=False)
class Sentence(Passage):
    text: str
    spans: np.ndarray  # [words, 2]: each word's characters
    tags: tuple[str, ...] | None = None
    split_by: str = "treebank"  # the key of `WORDS` that finds such words

    @classmethod
    def of_text(cls, text: str, split_by: str) -> Self:
        if isinstance(text, Words):
            sizes = np.fromiter(map(len, text.words), np.int32, len(text.words))
            ends = np.cumsum(sizes + 1, dtype=np.int32) - 1
            return cls(text, np.column_stack([ends - sizes, ends]))
        spans = [word.span() for word in WORDS[split_by].finditer(text)]
        return cls(text, np.array(spans, np.int32).reshape(-1, 2), None, split_by)

    @property
    def words(self) -> list[str]:
        return [self.text[start:end] for start, end in self.spans.tolist()]

    @property
    def truth(self) -> Any:
        return self.tags

    def characters(self, entity: Entity) -> tuple[int, int]:
        return int(self.spans[entity.first, 0]), int(self.spans[entity.stop - 1, 1])

    def words_after(self, offsets: Sequence[int]) -> list[int]:
        """Return the distinct words that are the next after these offsets, but never word 0."""
        words = set(self.spans[:, 0].searchsorted(offsets).tolist()) if offsets else set()
        return sorted(words - {0, len(self.spans)})

    def segment_starts(self, at_line_breaks: bool) -> list[int]:
        """Return the first word of each sentence but the first, and optionally of each line."""
        lines = line_starts(self.text) if at_line_breaks else []
        return self.words_after(lines + sentence_starts(self.text))

    def has_entity_across_lines(self) -> bool:
        """Whether one of the true entities has words on both sides of a line break."""
        starts = set(self.words_after(line_starts(self.text)))
        found = entities.entities_of(self.tags or ()) if starts else ()
        return any(starts.intersection(range(e.first + 1, e.stop)) for e in found)


@dataclass(frozen=True)
class Tagging(TokenTask):
    problem_type, prediction_key, baseline = "tagging", "entities", "the commonest tag"
    transformers_class, transformers_head = "ForTokenClassification", "classifier"
    metric_names = ("loss", "f1", "precision", "recall", "accuracy")
    usual_length, fits_length, abstains = 256, True, False

    has_entities: bool = True  # otherwise each word counts alone, whatever its tag
    split_by: str = "treebank"  # the key of `WORDS` for raw text
    # To predict, a text is split into sentences, which are joined again up to this many words. It
    # is 0 for a model trained on single sentences, and else the length of its longest row.
    context_words: int | None = None
    entities_cross_lines: bool = False  # true only if some in the training data did

    def __post_init__(self) -> None:
        if self.context_words is None:
            # kjbert.json lacks the field before version 3. Its length was fitted to the training
            # rows, or else left at the usual one, where only character spans hint at documents.
            longest = self.usual_length if self.split_by == "treebank" else Task.usual_length
            words = self.max_seq_length if self.max_seq_length > longest else 0
            object.__setattr__(self, "context_words", words)

    @classmethod
    def of_head(cls, labels: tuple[str, ...], **fields: Any) -> Self:
        has_entities = OUTSIDE in labels or all(map(entities.is_prefixed, labels))
        return cls(labels, has_entities=has_entities, context_words=0, **fields)

    @classmethod
    def of_data(cls, passages: Sequence[Sentence], tokens: Sequence[str], **fields: Any) -> Self:
        """Entities are learnt in BIO, whatever the file's scheme: every other tool reads that."""
        counts = _tag_counts(passages)
        fields["split_by"] = passages[0].split_by
        crossing = fields["entities_cross_lines"] = any(
            map(Sentence.has_entity_across_lines, passages)
        )
        sample = passages[:: -(-len(passages) // 2000)]
        documents = np.mean(
            [len(s.text) > _LONGEST_SENTENCE or any(s.segment_starts(not crossing)) for s in sample]
        )
        longest = max(len(row.spans) for row in passages)
        fields["context_words"] = longest if documents > _DOCUMENT_SHARE else 0
        inside = counts.keys() - {OUTSIDE}
        mostly_outside = counts[OUTSIDE] == max(counts.values(), default=0)
        if not (mostly_outside or all(map(entities.is_prefixed, inside))):
            return cls(tuple(sorted(counts)), has_entities=False, **fields)
        kinds = sorted({parsed(tag)[1] for tag in inside})
        return cls((OUTSIDE, *(f"{prefix}-{kind}" for kind in kinds for prefix in "BI")), **fields)

    def fitted(self, name: str, passages: Sequence[Sentence], flags: Mapping[str, Any]) -> Self:
        if not 1 < len(self.labels) <= MOST_TAGS:
            raise InputError(
                f"{name} has {count(len(self.labels), 'different tag')}, and tagging takes 2 to "
                f"{MOST_TAGS:,}. Check the tags, and --label_column."
            )
        if passages and all(map(str.isdecimal, self.labels)):
            log.warning(
                "The tags of %s are bare numbers, so each word is scored alone. For entities, "
                "write their names, such as B-PER, or save the data set as Parquet.",
                name,
            )
        return self

    @property
    def description(self) -> str:
        what = "entities of the types" if self.has_entities else "for each word, one of the tags"
        return f"{what} {listing(self.kinds, quote=False, most=10)}"

    @property
    def headline(self) -> tuple[str, ...]:
        return ("f1", "precision", "recall") if self.has_entities else ("accuracy",)

    @functools.cached_property
    def kinds(self) -> dict[str, int]:
        """The types of entities, or else the tags, each with its number."""
        inside = (parsed(tag)[1] for tag in self.labels if tag != OUTSIDE)
        names = dict.fromkeys(inside if self.has_entities else self.labels)
        return dict(zip(names, itertools.count()))

    def knows(self, tag: str) -> bool:
        if not self.has_entities:
            return tag in self.kinds
        return tag == OUTSIDE or parsed(tag)[1] in self.kinds

    def describe_labels(self, labels: np.ndarray) -> str:
        sentences = [sentence.tags or () for sentence in labels]
        counts = Counter(each.kind for tags in sentences for each in self._entities(tags))
        shown = listing((f"{shorten(kind)} ({counts[kind]:,})" for kind in self.kinds), quote=False)
        if not self.has_entities:
            return f"Tags, scored by word: {shown}."
        return f"Entities, tagged in {entities.scheme_of(sentences)}: {shown}."

    def lay(self, pieces: Pieces, texts: tuple[str, ...], passage: Sentence | None) -> Laid:
        sentence = passage or Sentence.of_text(texts[0], self.split_by)
        ids, firsts = pieces.of_words(sentence.words)
        targets = np.full(len(ids), UNREAD, np.int32)
        targets[firsts] = 0 if sentence.tags is None else self._targets(sentence.tags)
        room = self._room(pieces.start, pieces.end)
        parts = self._inference_parts(sentence, room)
        if parts != [(0, room)]:
            cuts, windows = firsts[[first for first, _ in parts[1:]]], []
            for n, own in enumerate(zip(np.split(ids, cuts), np.split(targets, cuts), strict=True)):
                windows += self._windows(pieces, *own, room=parts[n][1])
            sentence = replace(sentence, inference_windows=windows)
        return Laid(self._windows(pieces, ids, targets, room), sentence)

    def _inference_parts(self, sentence: Sentence, room: int) -> list[tuple[int, int]]:
        """Divide a text into parts like the training rows, which the model then reads alone.

        Returns each part's first word, and the most tokens in one of its windows.
        """
        length, text = len(sentence.spans), sentence.text
        is_short = len(text) <= _LONGEST_SENTENCE
        if not length or (is_short and isinstance(text, Words) and not line_starts(text)):
            return [(0, room)]  # the caller, who split it into words, gave it as one sentence
        starts = sentence.segment_starts(at_line_breaks=not self.entities_cross_lines)
        parts = []
        firsts = merge_segments(starts, length, self.context_words or 0)
        for first, stop in itertools.pairwise([*firsts, length]):
            start, end = sentence.characters(Entity(first, stop, ""))
            is_run_on = not self.context_words and end - start > _LONGEST_SENTENCE
            parts.append((first, min(room, _SENTENCE_TOKENS) if is_run_on else room))
        return parts

    def _windows(
        self, pieces: Pieces, ids: np.ndarray, targets: np.ndarray, room: int
    ) -> list[Window]:
        """Cut tokens into overlapping windows. Each target counts in just one of them."""
        starts = window_starts(len(ids), room, room - min(_OVERLAP, room // 4))
        best, windows = best_windows(len(ids), room, starts), []
        before, after = (np.full(len(marks), UNREAD) for marks in (pieces.start, pieces.end))
        for number, start in enumerate(starts):
            part = slice(start, start + room)
            own = np.where(best[part] == number, targets[part], UNREAD)
            shown = np.concatenate([pieces.start, ids[part], pieces.end])
            windows.append((shown, np.concatenate([before, own, after])))
        return windows

    def losses(self, labels: Array, logits: Array) -> Array:
        return -(log_softmax(logits) * (labels[:, None] == np.arange(len(self.labels)))).sum(-1)

    def baseline_scores(
        self, known: np.ndarray, labels: np.ndarray, weights: np.ndarray | None = None
    ) -> dict[str, float]:
        some = known[:: -(-len(known) // 2000)]
        seen = np.concatenate([self._targets(sentence.tags) for sentence in some])
        logits = np.log(np.bincount(seen, minlength=len(self.labels)) + 0.5)
        each = (np.broadcast_to(logits, (len(sentence.spans), len(logits))) for sentence in labels)
        return self.score(self.outcomes(labels, object_array(each)), labels)

    def review(self, labels: np.ndarray, outcomes: np.ndarray) -> Review:
        right = outcomes[:, _RIGHT + 1] == 0
        wrong = np.flatnonzero(~right)
        worst = wrong[largest(outcomes[wrong, CONFIDENCE])]
        shown = [self._marked(labels[i], outcomes[i]) for i in worst[:MOST_MISTAKES]]
        columns = {"True": [true for true, _ in shown], "Predicted": [own for _, own in shown]}
        tallies = self._tallies(outcomes.sum(0))
        return Review(worst, columns, right=right, tallies=tallies, kinds=tuple(self.kinds))

    def answer_texts(self, labels: np.ndarray, outcomes: np.ndarray) -> Iterable[tuple[str, str]]:
        """Only the entities on which the two differ."""
        for sentence, outcome in zip(labels, outcomes, strict=True):
            missed, claimed = (
                "; ".join(f"{sentence.text[slice(*sentence.characters(e))]} ({e.kind})" for e in of)
                for of in self._listed(outcome)
            )
            yield missed, claimed

    def predictions(self, logits: np.ndarray, labels: Any = None) -> list[dict[str, Any]]:
        return [{"entities": self._found(*pair)} for pair in zip(labels, logits, strict=True)]

    def if_confident(self, prediction: dict[str, Any], minimum: float) -> dict[str, Any]:
        return {"entities": [e for e in prediction["entities"] if e["confidence"] >= minimum]}

    def test_files(self, logits: np.ndarray, labels: Any) -> dict[str, str]:
        """CoNLL's columns: each word with its tag, and an empty line after each example."""
        lines = []
        for sentence, own in zip(labels, logits, strict=True):
            tagged = zip(sentence.words, self._tags(sentence, finite(own)), strict=True)
            cells = ((as_text(" ".join(cell.split())) for cell in pair) for pair in tagged)
            lines += [*(f"{word}\t{tag}\n" for word, tag in cells), "\n"]
        return {TEST_RESULTS: "".join(lines)}

    def _found(self, sentence: Sentence, logits: np.ndarray) -> list[dict[str, Any]]:
        sure, found = np.exp(log_softmax(finite(logits)).max(-1)), []
        for entity in self._entities(self._tags(sentence, logits)):
            start, end = sentence.characters(entity)
            place = {"start": start, "end": end, "text": sentence.text[start:end]}
            confidence = rounded(sure[entity.first : entity.stop].mean())
            found.append({"label": entity.kind, **place, "confidence": confidence})
        return found

    def _tags(self, sentence: Sentence, logits: np.ndarray) -> list[str]:
        """Return each word's likeliest tag, except that a line begins a new entity."""
        tags = [self.labels[k] for k in logits.argmax(-1).tolist()]
        if self.has_entities and not self.entities_cross_lines:
            for word in sentence.words_after(line_starts(sentence.text)):
                prefix, kind = parsed(tags[word])
                if opening := {"I": "B", "E": "S"}.get(prefix):
                    tags[word] = f"{opening}-{kind}"
        return tags

    def _entities(self, tags: Sequence[str]) -> list[Entity]:
        if self.has_entities:
            return entities.entities_of(tags)
        return [Entity(word, word + 1, tag) for word, tag in enumerate(tags)]

    @functools.cached_property
    def _outputs(self) -> dict[tuple[str, str], int]:
        """For each prefix of BIOES and each type, the nearest that the model has."""
        own = {parsed(tag): k for k, tag in enumerate(self.labels)}
        choices = {"B": "BISE", "I": "IBES", "E": "EIBS", "S": "SBIE"}
        return own | {
            (prefix, kind): next(own[p, kind] for p in nearest if (p, kind) in own)
            for kind in self.kinds
            for prefix, nearest in choices.items()
        }

    def _targets(self, tags: Sequence[str]) -> np.ndarray:
        if not self.has_entities:
            return np.array([self.kinds[tag] for tag in tags], np.int32)
        targets = [self._outputs.get(parsed(OUTSIDE), 0)] * len(tags)
        for first, stop, kind in entities.entities_of(tags):
            targets[first:stop] = (
                self._outputs[p, kind] for p in entities.prefixes_of(stop - first)
            )
        return np.array(targets, np.int32)

    @property
    def _columns(self) -> int:
        return _TALLIES + 3 * len(self.kinds)

    def _outcome(self, passage: Sentence, logits: np.ndarray) -> Sequence[float]:
        targets, logs = self._targets(passage.tags or ()), log_softmax(logits)
        true, claimed = (
            set(self._entities(tags)) for tags in (passage.tags or (), self._tags(passage, logs))
        )
        tallies = [0] * (3 * len(self.kinds))
        for part, found in enumerate((true & claimed, claimed, true)):
            for entity in found:
                tallies[part * len(self.kinds) + self.kinds[entity.kind]] += 1
        listed = [0] * _LISTED
        for n, e in enumerate(sorted(true ^ claimed)[:_LISTED]):
            digits = (e in claimed, e.first, e.stop - e.first, self.kinds[e.kind])
            listed[n] = int(np.ravel_multi_index(digits, _DIGITS, mode="clip"))
        loss, right = -logs[np.arange(len(targets)), targets].sum(), logs.argmax(-1) == targets
        return [loss, np.exp(logs.max(-1).sum()), len(targets), right.sum(), *listed, *tallies]

    def _tallies(self, sums: np.ndarray) -> Tallies:
        return Tallies(*sums[_TALLIES:].reshape(3, -1).astype(int))

    def _measure(self, sums: np.ndarray, examples: int) -> dict[str, Any]:
        hits, claimed, actual = (counts.sum() for counts in self._tallies(sums))
        return {
            "f1": 2 * hits / max(claimed + actual, 1),
            "precision": hits / max(claimed, 1),
            "recall": hits / max(actual, 1),
            "accuracy": sums[_RIGHT] / max(sums[COUNTED], 1),
        }

    def _listed(self, outcome: np.ndarray) -> tuple[list[Entity], list[Entity]]:
        """Those that the model missed, and those that it claimed wrongly."""
        found, kinds = (list[Entity](), list[Entity]()), list(self.kinds)
        for code in filter(None, outcome[_RIGHT + 1 : _TALLIES].astype(np.int64)):
            claimed, first, size, kind = map(int, np.unravel_index(code, _DIGITS))
            found[claimed].append(Entity(first, first + size, kinds[kind]))
        return found

    def _marked(self, sentence: Sentence, outcome: np.ndarray) -> list[Marked]:
        """The stretch around the first mistake, with the entities of `_listed`."""
        sides = self._listed(outcome)
        mistake, found = min([*sides[0], *sides[1]]), []
        first, stop = max(mistake.first - _AROUND, 0), mistake.stop + _AROUND
        shown = [[entity for entity in side if entity.first < stop] for side in sides]
        stop = min(max(stop, *(e.stop for side in shown for e in side)), len(sentence.spans))
        begin, end = sentence.characters(Entity(first, stop, ""))
        for side in shown:
            parts, at = [("… " * bool(first), "")], begin
            for entity in side:
                start, after = sentence.characters(entity)
                parts += [(sentence.text[at:start], ""), (sentence.text[start:after], entity.kind)]
                at = after
            rest = sentence.text[at:end] + " …" * (stop < len(sentence.spans))
            found.append(Marked([*parts, (rest, "")]))
        return found


def _tag_counts(sentences: Iterable[Sentence]) -> Counter[str]:
    return Counter(itertools.chain.from_iterable(sentence.tags or () for sentence in sentences))
