"""Reads annotation files without training, and shows what was read."""

from kjbert.tasks.entities import entities_of
from tests.data.tables.splits import read_split


def entities(sentence):
    """Each entity as (start, end, text, type)."""
    spans = ((*sentence.characters(entity), entity.kind) for entity in entities_of(sentence.tags))
    return [(start, end, sentence.text[start:end], kind) for start, end, kind in spans]


def names(path, **flags):
    """For each row of a file, its entities as (text, type)."""
    split, task = read_split(path, **flags)
    assert task.problem_type == "tagging" and task.has_entities
    return [[entity[2:] for entity in entities(sentence)] for sentence in split.labels]
