"""A split as the reader of tables gives it, before any row is held out or tokenized."""

from kjbert.config.settings import DataSettings
from kjbert.data.readers.reader import Request
from kjbert.data.readers.table import TableReader
from tests.toys import toy_architecture, toy_vocabulary


def read_split(path, **flags):
    """The training split and the task. A validation file is read too, if there is one."""
    settings = DataSettings(train_dataset_path=str(path), **flags)
    reader = TableReader(Request(settings, {}, None, toy_architecture(), toy_vocabulary(), None))
    split = reader.find("train")(True)
    if validation := reader.find("eval"):
        validation(True)
    return split, reader.task()
