import json

import pytest

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.surrogate.paper.points import read_packed_points, read_points


def line(point, **changes):
    return json.dumps({**point.model_dump(), **changes}) + "\n"


def test_a_folder_is_read_and_repeats_count_once(tmp_path, points):
    (tmp_path / "a.jsonl").write_text(line(points[0], seconds=3) + "\n" + line(points[1]))
    (tmp_path / "b.jsonl").write_text(line(points[1]) + line(points[2]))
    assert read_points(tmp_path) == points[:3]


def test_a_torn_last_line_is_skipped(tmp_path, points, caplog):
    (tmp_path / "a.jsonl").write_text(line(points[0]) + line(points[1])[:90])
    assert read_points(tmp_path) == points[:1]
    assert "a.jsonl, line 2: skipped a torn" in caplog.text


@pytest.mark.parametrize("loss", [None, float("nan")])
def test_a_diverged_run_is_skipped(tmp_path, points, caplog, loss):
    (tmp_path / "a.jsonl").write_text(line(points[0], loss=loss) + line(points[1]))
    assert read_points(tmp_path) == points[1:2]
    assert "line 1: skipped a run" in caplog.text


def test_a_torn_line_elsewhere_is_an_error(tmp_path, points):
    (tmp_path / "a.jsonl").write_text(line(points[0])[:90] + "\n" + line(points[1]))
    with pytest.raises(FedmooError, match=r"a\.jsonl, line 1: not valid JSON"):
        read_points(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format": 3}, "has format 3.*upgrade"),
        ({"accuracy": 97}, "accuracy"),
        ({"n_sc": 70}, "n_sc <= n_ac"),
        ({"settings": {}}, "num-partitions"),
    ],
)
def test_a_bad_point_names_its_line(tmp_path, points, changes, message):
    (tmp_path / "a.jsonl").write_text(line(points[0]) + line(points[1], **changes))
    with pytest.raises(FedmooError, match=rf"a\.jsonl, line 2, .*{message}"):
        read_points(tmp_path)


def test_a_missing_file(tmp_path):
    with pytest.raises(FedmooError, match="Cannot read"):
        read_points(tmp_path / "absent.jsonl")


def test_a_point_beyond_the_evidence_is_skipped_with_a_warning(tmp_path, points, caplog):
    (tmp_path / "a.jsonl").write_text(line(points[0]) + line(points[1], format=2, complexity=None))
    assert read_points(tmp_path) == points[:1] and "line 2: skipped" in caplog.text


def test_the_bundles_packed_points_are_the_corpus():
    assert read_packed_points() == read_points()
