"""The same sentences and questions, saved in many other ways than the cases have."""

import csv
import io
import itertools
import json

import pandas as pd
import pytest

from kjbert.errors import InputError
from kjbert.tasks.entities import prefixes_of
from tests.data.annotations.reading import names
from tests.data.tables.splits import offered, read_split
from tests.tasks.toys import jsonl

PEOPLE, PLACES = ("Ada Brook", "Tam", "Iven de Roo"), ("Elm Ford", "Norby")
FRAMES = (
    "{} left {} today .",
    "We met {} near {} , twice .",
    "Did {} see {} ?",
    "So {} likes {} !",
)
ROWS = list(itertools.product(FRAMES, PEOPLE, PLACES))
EXPECTED = [[(person, "PER"), (place, "LOC")] for _, person, place in ROWS]


def tagged(spell=lambda position, kind: f"{'B' if position in 'BS' else 'I'}-{kind}", outside="O"):
    """Each sentence as a list of (word, tag). `spell` is given a position of BIOES."""
    for frame, *found in ROWS:
        pairs, entities = [], zip(found, ("PER", "LOC"), strict=True)
        for word in frame.split():
            if word == "{}":
                name, kind = next(entities)
                tags = [spell(position, kind) for position in prefixes_of(len(name.split()))]
                pairs += zip(name.split(), tags, strict=True)
            else:
                pairs.append((word, outside))
        yield pairs


def lines(layout="{w} {t}", sentences=None, top="", between="\n"):
    blocks = (
        "".join(
            layout.format(w=w, t=t, n=n, s=s, low=w.lower(), pos="XY"[len(w) % 2] + "N") + "\n"
            for n, (w, t) in enumerate(pairs, 1)
        )
        for s, pairs in enumerate(sentences or tagged())
    )
    return top + between.join(blocks)


def table(rows, **options):
    file = io.StringIO()
    csv.writer(file, **options).writerows(rows)
    return file.getvalue()


def spanned(lead="", count=len, shift=(0, 0)):
    """Each text with its spans as (start, end, type, text), where `count` measures offsets."""
    for frame, *found in ROWS:
        text = lead + frame.format(*found)
        ends = ((text.index(name), text.index(name) + len(name)) for name in found)
        offsets = [(count(text[:a]) + shift[0], count(text[:b]) + shift[1]) for a, b in ends]
        yield (
            text,
            [
                (*at, kind, name)
                for at, kind, name in zip(offsets, ("PER", "LOC"), found, strict=True)
            ],
        )


def with_spans(spell, key="label", **options):
    return jsonl(
        {"text": text, key: [spell(*s) for s in spans]} for text, spans in spanned(**options)
    )


def bare(**options):
    return with_spans(lambda start, end, kind, _: [start, end, kind], **options)


def utf16(text):
    return len(text.encode("utf-16-le")) // 2


WORD_ROWS = [(s, n, w, t) for s, pairs in enumerate(tagged()) for n, (w, t) in enumerate(pairs)]
LISTS = [tuple(map(list, zip(*pairs, strict=True))) for pairs in tagged()]
FILES = {
    "lower_case.txt": lines(sentences=tagged(lambda p, k: f"{p.lower()}-{k}", "o")),
    "bmewo.txt": lines(sentences=tagged(lambda p, k: f"{dict(I='M', S='W').get(p, p)}_{k}")),
    "suffix_dash.txt": lines(sentences=tagged(lambda p, k: f"{k}_{p}", "-")),
    "colon_zero.txt": lines(sentences=tagged(lambda p, k: f"{p}:{k}", "0")),
    "bare_inside.txt": lines(sentences=tagged(lambda p, k: f"B_{k}" if p in "BS" else "I")),
    "types_alone.txt": lines("{w} {t} {pos}", tagged(lambda p, k: k)),
    "keyed.txt": lines("{w}\t{pos}\tGloss={low}|NE={t}").replace("|NE=O", ""),
    "middle.txt": lines("{n} {w} {t} {low} {pos}"),
    "sentence_first.txt": lines("s{s} {t} {w}"),
    "chunks_last.txt": lines("{w} {t} B-NP"),
    "header.txt": lines("{t}\t{w}", top="Exported corpus\nNER\tToken\n"),
    "comments.txt": lines(top="# two words\n", between="\n## note\n#c 1 2\n"),
    "double_spaced.txt": lines().replace("\n", "\r\r\n"),
    "blank_words.tsv": lines("{w}\t{t}").replace(
        "left\tO\n", "left\tO\n \tO\n\u200b\tO\n\xa0\tO\n"
    ),
    "no_blank_lines.txt": lines(between=""),
    "ids.tsv": lines("{s}\t{w}\t{t}", between=""),
    "padded.csv": lines("{w}, {t}", top="word, tag\n").replace(",, O", '",", O'),
    "quoted.tsv": lines('"{w}"\t"{t}"'),
    "titled.txt": lines(top="A corpus of ours\n\nEintrag Klasse\n"),
    "tabs.csv": lines("{w}\t{t}"),
    "semicolons.txt": lines("{w};{t}"),
    "counted.csv": table([("nr", "Wort", "Klasse"), *(row[1:] for row in WORD_ROWS)]),
    "no_header.csv": table((s, w, t) for s, _, w, t in WORD_ROWS),
    "word_rows.jsonl": jsonl({"doc": s, "token": w, "ne": t} for s, _, w, t in WORD_ROWS),
    "word_rows.xlsx": pd.DataFrame(WORD_ROWS, columns=["sent", "i", "word", "tag"]),
    "joined.tsv": "".join(f"{' '.join(w)}\t{' '.join(t)}\n" for w, t in LISTS),
    "comma_tags.csv": table(
        [("sentence", "word_labels"), *((" ".join(w), ",".join(t)) for w, t in LISTS)]
    ),
    "json_lists.csv": table(
        [("a", "b"), *(map(json.dumps, pair) for pair in LISTS)], delimiter=";"
    ),
    "numpy_lists.csv": table(
        [("tokens", "tags"), *((str(c).replace("', ", "' ") for c in r) for r in LISTS)]
    ),
    "other_keys.jsonl": jsonl({"bio": t, "sentence": w} for w, t in LISTS),
    "text_and_tags.jsonl": jsonl({"text": " ".join(w), "tags": t} for w, t in LISTS),
    "word_objects.jsonl": jsonl({"items": [{"w": w, "t": t} for w, t in p]} for p in tagged()),
    "type_first.jsonl": with_spans(lambda a, b, kind, name: [kind, a, b]),
    "text_first.jsonl": with_spans(lambda a, b, kind, name: [name, a, b, kind], "mentions"),
    "length.jsonl": with_spans(lambda a, b, k, n: {"offset": a, "length": b - a, "category": k}),
    "camel.jsonl": with_spans(
        lambda a, b, k, n: {"BeginOffset": a, "EndOffset": b, "Type": k}, "E"
    ),
    "range.jsonl": with_spans(lambda a, b, k, n: {"span": [a, b], "type": k, "entity": n}),
    "by_type.jsonl": jsonl(
        {"text": t, "ner": {k: [[a, b]] for a, b, k, _ in s}} for t, s in spanned()
    ),
    "parallel.jsonl": jsonl(
        {
            "text": t,
            "ents": dict(zip(("start", "end", "label"), zip(*s, strict=True), strict=False)),
        }
        for t, s in spanned()
    ),
    "tuples.csv": table([("body", "found"), *((t, str([x[:3] for x in s])) for t, s in spanned())]),
    "wrapped_pairs.json": json.dumps(
        {"classes": ["PER", "LOC"], "annotations": [[t, {"entities": s}] for t, s in spanned()]}
    ),
    "inclusive.jsonl": bare(shift=(0, -1)),
    "from_1.jsonl": bare(shift=(1, 0)),
    "bytes.jsonl": bare(lead="Café à Liège: ", count=lambda text: len(text.encode())),
    "crlf_lost.jsonl": bare(lead="Hi\n\nall\n", count=lambda text: len(text) + text.count("\n")),
    "utf16_and_crlf.jsonl": bare(lead="🙂 Hi\r\n\r\n", count=lambda t: utf16(t.replace("\r", ""))),
}


def save(folder, name, content):
    if isinstance(content, pd.DataFrame):
        content.to_excel(folder / name, index=False)
    else:
        (folder / name).write_bytes(content.encode())
    return folder / name


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("problem_type", [None, "tagging"])
def test_each_spelling_gives_the_same_entities(name, problem_type, tmp_path):
    assert names(save(tmp_path, name, FILES[name]), problem_type=problem_type) == EXPECTED


def test_a_long_first_block_and_a_type_with_spaces(tmp_path):
    text = "word O\n" * 3500 + "\n" + lines().replace("LOC", "Place of work")
    read = names(save(tmp_path, "a.txt", text))
    assert read == [[], *([person, (place[0], "Place of work")] for person, place in EXPECTED)]


def test_an_emoji_after_the_sample_still_decides_the_unit(tmp_path):
    text = bare() * 25 + bare(lead="🙂🙂🙂🙂 ", count=utf16)
    assert names(save(tmp_path, "a.jsonl", text)) == EXPECTED * 26


def test_brat_with_windows_line_ends_and_splits(tmp_path):
    for split in ("train", "dev"):
        (tmp_path / split).mkdir()
        for i, (text, spans) in enumerate(spanned(lead="Notes\r\n\r\n")):
            save(tmp_path / split, f"{i:02}.txt", text)
            ann = (f"T{n}\t{k} {a} {b}\t{name}\r\n" for n, (a, b, k, name) in enumerate(spans))
            save(tmp_path / split, f"{i:02}.ann", "".join(ann))
    assert names(tmp_path) == names(tmp_path / "dev" / "*") == EXPECTED


@pytest.mark.parametrize(
    "text",
    [
        lines("{w} {pos}"),
        lines("{w} {pos} yes").replace("YN yes", "YN no"),
        lines("{pos}\t{w}\t{low}"),
        table(
            [
                ("sentence_id", "word", "pos"),
                *((s, w, "XY"[len(w) % 2] + "N") for s, _, w, _ in WORD_ROWS),
            ]
        ),
    ],
    ids=["plain", "space_after", "tag_first", "table"],
)
def test_parts_of_speech_are_found_without_a_scheme(text, tmp_path):
    split, task = read_split(save(tmp_path, "a.txt", text))
    assert task.labels == ("XN", "YN") and [s.words for s in split.labels] == [w for w, _ in LISTS]


AMBIGUOUS = {
    "two_layers.txt": (lines("{w} {t} {t}x").replace("Ox", "O"), "label_column", {"2", "3"}),
    "case.txt": (lines().replace("B-LOC", "B-Loc", 1), "problem_type", {"tagging"}),
    "mark.jsonl": (bare().replace("LOC", "LOC,", 1), "problem_type", {"tagging"}),
    "span_rows.csv": (
        table([("text", "start", "end", "label"), *((t, *x[:3]) for t, s in spanned() for x in s)]),
        "problem_type",
        {"tagging", "single_label"},
    ),
    "unspaced.jsonl": (
        jsonl({"text": f"🙂{name}在北风镇", "label": [[2, 3, "PER"]]} for name in ("林禾", "周舟")),
        "offset_unit",
        {"utf16", "characters"},
    ),
}


@pytest.mark.parametrize("name", AMBIGUOUS)
def test_an_ambiguous_file_stops_with_flags_that_settle_it(name, tmp_path):
    text, flag, values = AMBIGUOUS[name]
    assert {remedy[flag] for remedy, *_ in offered(save(tmp_path, name, text))} == values


def test_rows_of_single_spans_are_joined_by_their_text(tmp_path):
    path = save(tmp_path, "a.csv", AMBIGUOUS["span_rows.csv"][0])
    assert names(path, problem_type="tagging") == EXPECTED


def test_the_unit_is_refused_where_it_is_unknown_or_has_no_effect(tmp_path):
    with pytest.raises(InputError, match="is unknown"):
        read_split(save(tmp_path, "a.jsonl", bare()), offset_unit="words")
    with pytest.raises(InputError, match="has no effect"):
        read_split(save(tmp_path, "a.txt", lines()), offset_unit="utf16")


def test_a_job_of_the_last_release_reads_its_file_as_it_did(tmp_path):
    path = save(tmp_path, "a.txt", lines("{w} {t} {pos}"))
    assert read_split(path, legacy=True)[1].labels == ("XN", "YN")


@pytest.mark.parametrize(
    "rows",
    [
        [("word", "label"), *((f"item{chr(97 + i)}", "SML"[i % 3]) for i in range(24))],
        [
            ("text", "label"),
            *((f"shop {i} is open", ("e-mail", "e-shop")[i % 2]) for i in range(24)),
        ],
        [
            ("text", "label"),
            *((f"donor number {i}", ("O", "O", "A", "B")[i % 4]) for i in range(24)),
        ],
    ],
    ids=["sizes", "hyphens", "blood"],
)
def test_classes_that_resemble_tags_stay_classes(rows, tmp_path):
    assert read_split(save(tmp_path, "a.csv", table(rows)))[1].problem_type == "single_label"


QUESTIONS = [
    (f"Who is it, number {i}?", text, name, start)
    for i, (text, [(start, _, _, name), _]) in enumerate(spanned(lead="🙂 This is what we know. "))
]
QUESTION_FILES = {
    "german.csv": table([("Frage", "Absatz", "Antwort"), *(row[:3] for row in QUESTIONS)]),
    "no_header.tsv": table(((c, a, q, s) for q, c, a, s in QUESTIONS), delimiter="\t"),
    "both_ends.csv": table(
        [("q", "c", "a", "to", "at"), *((*r[:3], r[3] + len(r[2]), r[3]) for r in QUESTIONS)]
    ),
    "utf16.jsonl": jsonl(
        {"prompt": q, "article": c, "gold": [{"text": a, "start": s + 1}]}
        for q, c, a, s in QUESTIONS
    ),
}


@pytest.mark.parametrize("name", QUESTION_FILES)
@pytest.mark.parametrize("problem_type", [None, "question_answering"])
def test_questions_are_found_under_any_names(name, problem_type, tmp_path):
    split, _ = read_split(save(tmp_path, name, QUESTION_FILES[name]), problem_type=problem_type)
    assert [(q.text, q.context, *q.answers, q.answer_start) for q in split.labels] == QUESTIONS
