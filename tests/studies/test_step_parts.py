import pytest

from kjbert.studies.step_parts import PARTS, Operation, divide

PROGRAM = """HloModule jit_train_step, is_scheduled=true

ENTRY %main (x: f32[4]) -> f32[4] {
  %loop = (s32[]) while(%x), body=%body, metadata={op_name="jit(train_step)/while"}
  %words = f32[4] fusion(%x), metadata={op_name="jit(train_step)/jvp(embeddings)/add"}
  %wide = f32[4] dot(%words, %x), metadata={op_name="jit(train_step)/transpose(jvp(feed_forward))"}
  %copy.1 = f32[4] copy(%wide)
  %psum = f32[4] all-reduce(%copy.1), metadata={op_name="jit(train_step)/optimizer/reduce_sum"}
  ROOT %update = f32[4] fusion(%psum), metadata={op_name="jit(train_step)/optimizer/sub"}
}
"""


def test_operations_count_for_their_scopes_and_the_earlier_device_waits():
    quick = {"loop": (0, 4), "words": (0, 1), "wide": (1, 3), "copy.1": (3, 4)}
    slow = {"loop": (0, 6), "words": (0, 1), "wide": (1, 5), "copy.1": (5, 6)}
    quick |= {"psum": (4, 7), "update": (7, 9)}
    slow |= {"psum": (6, 7), "update": (7, 9)}
    operations = [
        Operation(name, run, 10 * run + start, 10 * run + end)
        for run in range(2)
        for device in (quick, slow)
        for name, (start, end) in device.items()
    ]
    expected = dict(zip(PARTS, (0.1, 0.3, 0.1, 0.2, 0.1, 0.1, 0.1), strict=True))
    assert divide(operations, PROGRAM, 20) == pytest.approx(expected)


def test_operations_side_by_side_share_the_time():
    shares = divide([Operation("words", 0, 0, 1), Operation("wide", 0, 0, 3)], PROGRAM, 3)
    assert (shares["embeddings"], shares["feed_forward"], shares["other"]) == (0.25, 0.75, 0)


def test_an_empty_profile_leaves_all_to_other():
    assert divide([], PROGRAM, 1) == dict.fromkeys(PARTS, 0) | {"other": 1}
