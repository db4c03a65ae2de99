import pytest

from kjbert.model.spec import TrainedModel
from kjbert.tasks import SingleLabel
from kjbert.weights.preset import write_preset
from tests.toys import random_weights, toy_architecture, toy_vocabulary


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    folder, arch = tmp_path_factory.mktemp("served"), toy_architecture()
    task = SingleLabel(("a", "b", "c"), num_texts=1, text_columns=("body",), id_column="key")
    write_preset(TrainedModel(arch, random_weights(arch, 3), task, toy_vocabulary()), folder)
    return folder
