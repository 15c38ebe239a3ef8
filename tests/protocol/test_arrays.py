import pytest

from fedmoo_app.protocol.arrays import ArrayReader


def test_an_array_that_runs_past_the_end_is_refused_and_not_cut_short():
    with pytest.raises(ValueError, match="no array of 3 float32 at byte 0"):
        ArrayReader(memoryview(bytes(8))).take("float32", 0, 3)
