import re
import shlex

import numpy as np
import pytest

from kjbert.reports.next_steps import RunFiles
from kjbert.reports.run_report import render_report
from kjbert.tasks import TASKS, MultiLabel, Regression, SingleLabel, statistics
from tests import browser
from tests.browser import parse, tables, text_of
from tests.reports.runs import report_inputs

PETS = SingleLabel(("cat", "dog", "eel"))


def pets():
    shares = [[0.8, 0.1, 0.1], [0.3, 0.6, 0.1], [0.05, 0.9, 0.05], [0.1, 0.8, 0.1], [0.7, 0.2, 0.1]]
    return report_inputs(PETS, [0, 0, 0, 1, 2], np.log(shares), [(t,) for t in "abcde"])


def plot_titles(document):
    return [plot.findtext("title") for plot in document.iter("svg")]


def test_single_label():
    document = parse(render_report(**pets()))
    assert document.findtext("head/title") == "tiny trained on pets.csv"
    assert [heading.text for heading in document.iter("h2")] == [
        *("Verdict", "What to do next", "Most confident mistakes", "Scores by class"),
        *("Confusions", "About this run", "Training curves"),
    ]
    scores = tables(document, "Verdict")[0]
    assert [row[1] for row in scores] == ["Accuracy", "0.4000", "0.6000"]
    assert "no better than always predicting" in text_of(document.find(".//p[@class='warning']"))
    assert tables(document, "Confusions")[0][1:] == [
        ["cat", "1", "2", "0"],
        ["dog", "0", "1", "0"],
        ["eel", "1", "0", "0"],
    ]
    assert tables(document, "Scores by class")[0][1:] == [
        ["cat", "0.500", "0.333", "0.400", "3", "2", "1"],
        ["dog", "0.333", "1.000", "0.500", "1", "0", "2"],
        ["eel", "–", "0.000", "0.000", "1", "1", "0"],
    ]
    assert tables(document, "Most confident mistakes")[0][1:] == [
        ["3", "c", "cat", "dog", "0.900"],
        ["5", "e", "eel", "cat", "0.700"],
        ["2", "b", "cat", "dog", "0.600"],
    ]
    assert plot_titles(document) == [
        "Main thread",
        "Meanwhile, in the background",
        "Training loss",
        "Learning rate",
        "Validation scores",
        "Validation loss",
    ]


def commands(document):
    return [shlex.split(text_of(block)) for block in document.iterfind(".//li/pre")]


def test_the_next_steps_follow_the_verdict_and_the_lists_of_rows():
    inputs = pets()
    (compare,) = commands(parse(render_report(**inputs)))  # it has not learnt
    assert compare[1] == "evaluate" and "--against=my runs/out" in compare
    inputs["metrics"]["findings"] = []
    inputs["files"] = RunFiles("it's", {"suspects.csv": 0, "to_label.csv": 7})
    document = parse(render_report(**inputs))
    assert [words[1:3] for words in commands(document)] == [
        ["train", "--train_dataset_path=data/pets.csv,it's/to_label.csv"],
        ["predict", "--model=it's"],
        ["serve", "--model=it's"],
    ]
    assert [link.get("href") for link in document.iter("a")] == ["to_label.csv", "mistakes.csv"]
    assert "7 unlabelled rows" in text_of(document)
    scores = {"old": 0.9, "new": 0.4, "value": -0.5, "interval": [-0.6, -0.4]}
    counts = {"changed": 3, "better": 0, "worse": 3, "metrics": {"accuracy": scores}}
    verdict = {"against": "v1", "metric": "accuracy", "winner": "old"}
    inputs["metrics"]["difference"] = scores | counts | verdict
    text = text_of(parse(render_report(**inputs)))
    assert "worse than v1" in text and "Keep v1" in text and "kjbert serve" not in text


def test_the_reliability_plot_has_a_point_for_each_full_bin():
    # Of 20 rows at 0.65 all are right, and of 20 at 0.95 half. Three at 0.75 join the latter.
    confidence = np.repeat([0.65, 0.75, 0.95], [20, 3, 20])
    labels = np.repeat([1, 0], [33, 10])
    task, logits = SingleLabel(("a", "b")), np.log(np.column_stack([1 - confidence, confidence]))
    inputs = report_inputs(task, labels, logits)
    inputs["metrics"]["eval"] |= statistics.details(task, inputs["outcomes"], labels)
    inputs["metrics"]["calibration"] = statistics.coverage(task, inputs["outcomes"], labels)
    plot = parse(render_report(**inputs)).find(".//svg[title='Reliability']")
    (origin, end), model = (
        np.array([point.split(",") for point in line.get("points").split()], float)
        for line in plot.iter("polyline")
    )
    expected = [[0.65, 1], [confidence[20:].mean(), 13 / 23]]
    np.testing.assert_allclose((model - origin) / (end - origin), expected, atol=0.002)


def test_multi_label_without_texts():
    labels = np.array([[1, 0], [1, 1], [1, 0]], np.float32)
    inputs = report_inputs(MultiLabel(("a", "b")), labels, [[5, -5], [9, -1], [-1, 2]])
    document = parse(render_report(**inputs))
    assert tables(document, "Scores by label")[0][1][:4] == ["a", "1.000", "0.667", "0.800"]
    assert tables(document, "Most confident mistakes")[0][1:] == [
        ["3", "a", "a (0.269)", "b (0.881)"],
        ["2", "a\nb", "b (0.269)", "–"],
    ]


def test_regression_on_pairs():
    texts = [("a", "b"), ("c", "d")]
    inputs = report_inputs(Regression(), [1.0, 4.0], [[1.5], [2.0]], texts)
    document = parse(render_report(**inputs))
    assert "Validation examples" in plot_titles(document)
    assert tables(document, "Largest errors")[0][1:] == [
        ["2", "c", "d", "4.000", "2.000", "-2.000"],
        ["1", "a", "b", "1.000", "1.500", "0.500"],
    ]


def test_a_large_run_gives_a_small_page_that_shows_the_worst_classes():
    task = SingleLabel(tuple(f"c{i}" for i in range(1000)))
    labels = np.tile(np.arange(1000), 2)
    logits = np.eye(1000)[np.where(labels == 700, 900, labels)]
    html = render_report(**report_inputs(task, labels, logits, [("x" * 10**6,)] * 2000, 200_000))
    assert len(html) < 400_000
    document = parse(html)
    (common,) = tables(document, "Confusions")  # and no matrix, which would be nearly empty
    assert common[1:] == [["c700", "c900", "2"]]
    weakest, everything = tables(document, "Scores by class")
    assert [row[0] for row in weakest[1:3]] == ["c700", "c900"]
    assert len(everything) == 1001


@pytest.mark.parametrize("problem", ["single_label", "multi_label", "regression"])
def test_one_step_and_one_example_without_a_mistake(problem):
    labels, logits = {
        "single_label": ([0], [[1, -1]]),
        "multi_label": ([[1.0, 0.0]], [[1, -1]]),
        "regression": ([0.0], [[0]]),
    }[problem]
    task = TASKS[problem](() if problem == "regression" else ("a", "b"))
    html = render_report(**report_inputs(task, labels, logits, steps=1))
    assert "1 step on" in html
    assert not re.search(r"\b(nan|inf)\b", html)


def test_a_run_without_validation():
    inputs = pets() | {"outcomes": None}
    inputs["history"] = [line for line in inputs["history"] if "eval" not in line]
    del inputs["metrics"]["eval"], inputs["metrics"]["majority"]
    document = parse(render_report(**inputs))
    assert "no validation set" in text_of(document)
    assert plot_titles(document)[-2:] == ["Training loss", "Learning rate"]


def test_a_run_without_training():
    inputs = pets() | {"history": []}
    inputs["metrics"]["eval_mismatched"] = inputs["metrics"]["eval"] | {"accuracy": 0.25}
    del inputs["metrics"]["train"]
    document = parse(render_report(**inputs))
    assert tables(document, "Verdict")[0][2][:2] == ["Validation, mismatched", "0.2500"]
    assert "Training curves" not in [heading.text for heading in document.iter("h2")]


def test_scripts_stay_text_in_a_browser(tmp_path):
    script = "<script>document.title='ran'</script>"
    text = f"</td>{script}<img src=x onerror=\"document.title='ran'\">"
    task = SingleLabel(("plain", script))
    inputs = report_inputs(task, [0, 1], [[0, 1], [0, 1]], [(text,), ("b",)])
    html = render_report(**inputs | {"flags": f"</pre>{script}", "files": RunFiles(script)})

    def load(source):
        (tmp_path / "report.html").write_text(source, encoding="utf-8")
        return browser.load(tmp_path / "report.html")

    document = load(html)
    assert document.findtext("head/title") == "tiny trained on pets.csv"
    assert not {"script", "img"} & {node.tag for node in document.iter()}
    assert tables(document, "Most confident mistakes")[0][1][1:4] == [text, "plain", script]

    # The policy is a second guard: it stops a script that does get in, and which runs without it.
    unescaped = html.replace("</body>", f"{script}</body>")
    assert load(unescaped).findtext("head/title") == "tiny trained on pets.csv"
    assert load(unescaped.replace("Content-Security-Policy", "")).findtext("head/title") == "ran"
