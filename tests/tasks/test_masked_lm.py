import numpy as np
import pytest

from kjbert.tasks.tokens import UNREAD
from tests.commands import toy_rows
from tests.tasks.toys import read, saved

TEXTS = [" ".join([text] * 8) for text, _ in toy_rows(300)]


def test_masks_follow_googles_shares_and_change_with_the_epoch(tmp_path):
    data = read(saved(tmp_path / "a.txt", "\n".join(TEXTS)), "--problem_type=masked_lm")
    task, shown = data.task, data.training_examples
    whole = np.where(shown.targets == UNREAD, shown.token_ids, shown.targets)
    draws = [
        task.epoch_inputs(shown.token_ids, shown.targets, shown.offsets, seed, epoch)
        for seed, epoch in ((0, 0), (0, 0), (0, 1), (1, 0))
    ]
    assert [np.array_equal(ids, draws[0][0]) for ids, _ in draws] == [True, True, False, False]
    for ids, targets in draws:
        picked = targets != UNREAD
        np.testing.assert_array_equal(np.where(picked, targets, ids), whole)
        assert picked.sum() / (len(ids) - 2 * len(shown)) == pytest.approx(0.15, abs=0.01)
        assert (ids[picked] == task.mask_id).mean() == pytest.approx(0.8, abs=0.03)
        assert (ids[picked] == targets[picked]).mean() == pytest.approx(0.1, abs=0.03)
        assert not picked[shown.offsets[:-1]].any() and not picked[shown.offsets[1:] - 1].any()


def test_a_tables_column_reads_as_its_lines_do(tmp_path):
    table = "id,text,label\n" + "".join(f"{i},{text},{i % 2}\n" for i, text in enumerate(TEXTS))
    files = saved(tmp_path / "a.csv", table), saved(tmp_path / "a.txt", "\n".join(TEXTS))
    one, other = (read(path, "--problem_type=masked_lm").train for path in files)
    np.testing.assert_array_equal(one.token_ids, other.token_ids)
