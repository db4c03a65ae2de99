import json

from kjbert.inference.files.predict import PredictRequest, predict_file
from tests.data.jobs import EVERYTHING, assert_same, load, write_rte
from tests.data.test_tfds import publish, server  # noqa: F401
from tests.inference.test_predict_file import WordCounter


def test_a_tfds_set_is_read_as_a_table(server, tmp_path):  # noqa: F811
    publish(server, write_rte(tmp_path / "RTE"))
    expected = load(EVERYTHING, task_name="rte", data_dir=tmp_path / "RTE")
    data = load(EVERYTHING, tfds_name="glue/rte")
    assert data.task.labels == expected.task.labels
    assert (data.task.text_columns, data.task.id_column) == (("sentence1", "sentence2"), "idx")
    assert_same(data.train, expected.train)
    assert_same(data.evals["eval"], expected.evals["eval"])
    assert_same(data.test, expected.test)

    output = tmp_path / "out.jsonl"
    request = PredictRequest(None, str(output), tfds_name="glue/rte", tfds_split="train")
    assert predict_file(WordCounter(data.task), request).scores["examples"] == 3
    assert [json.loads(line)["id"] for line in output.read_text().splitlines()] == [0, 1, 2]
