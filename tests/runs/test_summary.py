import fedmoo_app
from fedmoo_app.records.results import fixed_criteria


def test_a_summary_says_which_criteria_move(settings_of):
    summary = fedmoo_app.run(settings_of(criteria="l2:0.01,proximal:0.1").as_config())
    assert summary["moving_criteria"] == ["proximal:0.1"]
    assert fixed_criteria(summary) == ["l2:0.01"]
    assert fixed_criteria(summary | {"moving_criteria": ["l2:0.01"]}) == ["proximal:0.1"]
