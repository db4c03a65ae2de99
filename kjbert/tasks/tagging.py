"""Tagging: a tag for each word, for entities or parts of speech. Its first token carries it."""

import bisect
import functools
import itertools
import logging
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from kjbert.errors import InputError
from kjbert.tasks import entities
from kjbert.tasks.entities import OUTSIDE, Entity, parsed
from kjbert.tasks.review import (
    CONFIDENCE_LEVELS,
    MISTAKES_SHOWN,
    ClassCounts,
    HighlightedText,
    Review,
    top_indices,
)
from kjbert.tasks.sentences import (
    line_starts,
    merge_segments,
    visible,
)
from kjbert.tasks.tagged_text import Sentence, Words
from kjbert.tasks.task import CONFIDENCE, TEST_RESULTS, Array, Task, finite, log_softmax, rounded
from kjbert.tasks.tokens import (
    COUNTED,
    UNREAD,
    TaskTokenizer,
    TokenTask,
    Window,
    WindowedExample,
    best_windows,
    object_array,
    window_starts,
)
from kjbert.wording import as_text, count, listing, shorten

log = logging.getLogger(__name__)

_MAX_TAGS = 1000
_OVERLAP = 64  # tokens that two windows share, but at most a quarter of a window
# After `COUNTED`, outcomes hold the number of words that are tagged rightly, then the first few
# entities that were missed or wrongly predicted, and last the `ClassCounts` of the types.
_RIGHT, _LISTED = COUNTED + 1, 16
_CLASS_COUNTS = _RIGHT + 1 + _LISTED
# Such an entity is packed into one number: whether it was predicted, its first word, size and type.
_FIELD_SIZES = (2, 1 << 21, 1 << 16, 1 << 14)
# A stretch of more characters without a sentence's end, such as a table, is not one sentence. A
# model that was trained on sentences reads it in windows of about a sentence's length.
_LONGEST_SENTENCE, _SENTENCE_TOKENS = 320, 32
_DOCUMENT_SHARE = 0.1  # of the training rows: if more are documents, the model learns documents
_AROUND = 25  # words that a report shows before and after a mistake


def _confidence(probabilities: Sequence[float], entity: Entity) -> float:
    """Return the mean probability of an entity's tags, which --min_confidence is compared with."""
    return rounded(sum(probabilities[entity.first : entity.stop]) / (entity.stop - entity.first))


@dataclass(frozen=True)
class Tagging(TokenTask):
    """Classifies each word. If the tags mark entities, whole entities are scored."""

    problem_type, prediction_key, baseline = "tagging", "entities", "the commonest tag"
    transformers_class, transformers_head = "ForTokenClassification", "classifier"
    metric_names = ("loss", "f1", "precision", "recall", "accuracy")
    item_fields = ("label", "start", "end", "text", "confidence")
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
        """Learn entities in BIO, whatever the file's scheme, since all other tools read BIO."""
        counts = Counter(itertools.chain.from_iterable(row.tags or () for row in passages))
        fields["split_by"] = passages[0].split_by
        crossing = any(map(Sentence.has_entity_across_lines, passages))
        fields["entities_cross_lines"] = crossing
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

    def with_flags(self, name: str, passages: Sequence[Sentence], flags: Mapping[str, Any]) -> Self:
        if not 1 < len(self.labels) <= _MAX_TAGS:
            raise InputError(
                f"{name} has {count(len(self.labels), 'different tag')}, and tagging takes 2 to "
                f"{_MAX_TAGS:,}. Check the tags, and --label_column."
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
        """The index of each entity type, or of each tag if the tags mark no entities."""
        inside = (parsed(tag)[1] for tag in self.labels if tag != OUTSIDE)
        names = dict.fromkeys(inside if self.has_entities else self.labels)
        return dict(zip(names, itertools.count()))

    def knows(self, tag: str) -> bool:
        """Return whether the model can predict this tag, in whichever scheme it is written."""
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

    def to_windows(
        self, tokenizer: TaskTokenizer, texts: tuple[str, ...], passage: Sentence | None
    ) -> WindowedExample:
        sentence = passage or Sentence.of_text(texts[0], self.split_by)
        words = sentence.words if sentence.text.isascii() else list(map(visible, sentence.words))
        ids, word_starts = tokenizer.of_words(words)
        targets = np.full(len(ids), UNREAD, np.int32)
        targets[word_starts] = 0 if sentence.tags is None else self._targets(sentence.tags)
        room = self._room(tokenizer.start, tokenizer.end)
        parts = self._inference_parts(sentence, room)
        if parts != [(0, room)]:
            cuts, windows = word_starts[[first for first, _ in parts[1:]]], []
            pieces = zip(np.split(ids, cuts), np.split(targets, cuts), parts, strict=True)
            for part_ids, part_targets, (_, part_room) in pieces:
                windows += self._windows(tokenizer, part_ids, part_targets, part_room)
            sentence = replace(sentence, inference_windows=windows)
        return WindowedExample(self._windows(tokenizer, ids, targets, room), sentence)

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
        self, tokenizer: TaskTokenizer, ids: np.ndarray, targets: np.ndarray, room: int
    ) -> list[Window]:
        """Cut tokens into overlapping windows. Each target counts in just one of them."""
        starts = window_starts(len(ids), room, room - min(_OVERLAP, room // 4))
        best, windows = best_windows(len(ids), room, starts), []
        before, after = (np.full(len(marks), UNREAD) for marks in (tokenizer.start, tokenizer.end))
        for number, start in enumerate(starts):
            part = slice(start, start + room)
            counted = np.where(best[part] == number, targets[part], UNREAD)
            inputs = np.concatenate([tokenizer.start, ids[part], tokenizer.end])
            windows.append((inputs, np.concatenate([before, counted, after])))
        return windows

    def losses(self, labels: Array, logits: Array) -> Array:
        return -(log_softmax(logits) * (labels[:, None] == np.arange(len(self.labels)))).sum(-1)

    def baseline_scores(
        self, known: np.ndarray, labels: np.ndarray, weights: np.ndarray | None = None
    ) -> dict[str, float]:
        sample = known[:: -(-len(known) // 2000)]
        seen = np.concatenate([self._targets(sentence.tags) for sentence in sample])
        logits = np.log(np.bincount(seen, minlength=len(self.labels)) + 0.5)
        each = (np.broadcast_to(logits, (len(sentence.spans), len(logits))) for sentence in labels)
        return self.score(self.outcomes(labels, object_array(each)), labels)

    def review(self, labels: np.ndarray, outcomes: np.ndarray) -> Review:
        right = outcomes[:, _RIGHT + 1] == 0
        wrong = np.flatnonzero(~right)
        worst = wrong[top_indices(outcomes[wrong, CONFIDENCE])]
        shown = [self._highlighted(labels[i], outcomes[i]) for i in worst[:MISTAKES_SHOWN]]
        columns = {"True": [pair[0] for pair in shown], "Predicted": [pair[1] for pair in shown]}
        sums = outcomes.sum(0)
        counts, kinds = self._class_counts(sums), tuple(self.kinds)
        # The outcomes in an older checkpoint end before the counts by confidence.
        by_level = sums[_CLASS_COUNTS + 3 * len(kinds) :].reshape(-1, 2)
        return Review(
            worst,
            columns,
            right=right,
            class_counts=counts,
            kinds=kinds,
            entities_by_level=by_level,
        )

    def answer_texts(self, labels: np.ndarray, outcomes: np.ndarray) -> Iterable[tuple[str, str]]:
        """Yield only the entities that were missed, and those that were wrongly predicted."""
        for sentence, outcome in zip(labels, outcomes, strict=True):
            missed, predicted = (
                "; ".join(f"{sentence.text[slice(*sentence.characters(e))]} ({e.kind})" for e in of)
                for of in self._wrong_entities(outcome)
            )
            yield missed, predicted

    def predictions(self, logits: np.ndarray, labels: Any = None) -> list[dict[str, Any]]:
        return [{"entities": found} for found in map(self._predicted_entities, labels, logits)]

    def if_confident(self, prediction: dict[str, Any], minimum: float) -> dict[str, Any]:
        return {"entities": [e for e in prediction["entities"] if e["confidence"] >= minimum]}

    def test_files(self, logits: np.ndarray, labels: Any) -> dict[str, str]:
        """Write CoNLL's format: a line for each word and tag, and an empty one after a row."""
        lines = []
        for sentence, word_logits in zip(labels, logits, strict=True):
            tagged = zip(sentence.words, self._tags(sentence, finite(word_logits)), strict=True)
            cells = ((as_text(" ".join(cell.split())) for cell in pair) for pair in tagged)
            lines += [*(f"{word}\t{tag}\n" for word, tag in cells), "\n"]
        return {TEST_RESULTS: "".join(lines)}

    def _predicted_entities(self, sentence: Sentence, logits: np.ndarray) -> list[dict[str, Any]]:
        confidences, results = np.exp(log_softmax(finite(logits)).max(-1)).tolist(), []
        for entity in self._entities(self._tags(sentence, logits)):
            start, end = sentence.characters(entity)
            place = {"start": start, "end": end, "text": sentence.text[start:end]}
            confidence = _confidence(confidences, entity)
            results.append({"label": entity.kind, **place, "confidence": confidence})
        return results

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
        """The index of the model's closest tag, for each pair of a BIOES prefix and a type."""
        exact = {parsed(tag): k for k, tag in enumerate(self.labels)}
        choices = {"B": "BISE", "I": "IBES", "E": "EIBS", "S": "SBIE"}
        return exact | {
            (prefix, kind): next(exact[p, kind] for p in nearest if (p, kind) in exact)
            for kind in self.kinds
            for prefix, nearest in choices.items()
        }

    def _targets(self, tags: Sequence[str]) -> np.ndarray:
        if not self.has_entities:
            return np.array([self.kinds[tag] for tag in tags], np.int32)
        targets = [self._outputs.get(parsed(OUTSIDE), 0)] * len(tags)
        for first, stop, kind in entities.entities_of(tags):
            prefixes = entities.prefixes_of(stop - first)
            targets[first:stop] = (self._outputs[prefix, kind] for prefix in prefixes)
        return np.array(targets, np.int32)

    @property
    def _columns(self) -> int:
        return _CLASS_COUNTS + 3 * len(self.kinds) + 2 * len(CONFIDENCE_LEVELS)

    def _outcome(self, passage: Sentence, logits: np.ndarray) -> Sequence[float]:
        targets, log_probabilities = self._targets(passage.tags or ()), log_softmax(logits)
        true = set(self._entities(passage.tags or ()))
        predicted = set(self._entities(self._tags(passage, log_probabilities)))
        class_counts = [0] * (3 * len(self.kinds))
        for part, group in enumerate((true & predicted, predicted, true)):
            for entity in group:
                class_counts[part * len(self.kinds) + self.kinds[entity.kind]] += 1
        listed = [0] * _LISTED
        for n, e in enumerate(sorted(true ^ predicted)[:_LISTED]):
            fields = (e in predicted, e.first, e.stop - e.first, self.kinds[e.kind])
            listed[n] = int(np.ravel_multi_index(fields, _FIELD_SIZES, mode="clip"))
        loss = -log_probabilities[np.arange(len(targets)), targets].sum()
        confidence = np.exp(log_probabilities.max(-1).sum())
        right = (log_probabilities.argmax(-1) == targets).sum()
        probabilities = np.exp(log_probabilities.max(-1)).tolist()
        by_level = [0] * (2 * len(CONFIDENCE_LEVELS))  # see `Review.entities_by_level`
        for entity in predicted:
            level = bisect.bisect_right(CONFIDENCE_LEVELS, _confidence(probabilities, entity)) - 1
            by_level[2 * level + (entity in true)] += 1
        return [loss, confidence, len(targets), right, *listed, *class_counts, *by_level]

    def _class_counts(self, sums: np.ndarray) -> ClassCounts:
        counts = sums[_CLASS_COUNTS : _CLASS_COUNTS + 3 * len(self.kinds)]
        return ClassCounts(*counts.reshape(3, -1).astype(int))

    def _measure(self, sums: np.ndarray, examples: int) -> dict[str, Any]:
        correct, predicted, actual = (counts.sum() for counts in self._class_counts(sums))
        return {
            "f1": 2 * correct / max(predicted + actual, 1),
            "precision": correct / max(predicted, 1),
            "recall": correct / max(actual, 1),
            "accuracy": sums[_RIGHT] / max(sums[COUNTED], 1),
        }

    def _wrong_entities(self, outcome: np.ndarray) -> tuple[list[Entity], list[Entity]]:
        """Unpack the entities that the model missed, and those that it predicted wrongly."""
        sides, kinds = (list[Entity](), list[Entity]()), list(self.kinds)
        for code in filter(None, outcome[_RIGHT + 1 : _CLASS_COUNTS].astype(np.int64)):
            was_predicted, first, size, kind = map(int, np.unravel_index(code, _FIELD_SIZES))
            sides[was_predicted].append(Entity(first, first + size, kinds[kind]))
        return sides

    def _highlighted(self, sentence: Sentence, outcome: np.ndarray) -> list[HighlightedText]:
        """Return the text around the first mistake, with its true and its predicted entities."""
        sides = self._wrong_entities(outcome)
        mistake, texts = min([*sides[0], *sides[1]]), []
        first, stop = max(mistake.first - _AROUND, 0), mistake.stop + _AROUND
        shown = [[entity for entity in side if entity.first < stop] for side in sides]
        stop = min(max(stop, *(e.stop for side in shown for e in side)), len(sentence.spans))
        begin, end = sentence.characters(Entity(first, stop, ""))
        for side in shown:
            parts, cursor = [("… " if first else "", "")], begin
            for entity in side:
                start, after = sentence.characters(entity)
                parts.append((sentence.text[cursor:start], ""))
                parts.append((sentence.text[start:after], entity.kind))
                cursor = after
            rest = sentence.text[cursor:end] + (" …" if stop < len(sentence.spans) else "")
            texts.append(HighlightedText([*parts, (rest, "")]))
        return texts
