"""The shipped networks, against the runs that they were fitted to."""

from pathlib import Path

import numpy as np
import pytest

import fedmoo_app
from fedmoo_app.surrogate.probe.network import shipped_network


@pytest.fixture(scope="module")
def examples():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parents[2] / "experiments" / "planner")
        import evidence

        return evidence.all_examples()


@pytest.mark.parametrize("name", ["general", "plain"])
def test_it_belongs_to_the_stored_runs_and_to_todays_columns(examples, name):
    own = examples.rows(examples.is_plain) if name == "plain" else examples
    network = shipped_network(name)
    assert network.file.runs == len(set(own.run))
    np.testing.assert_allclose(np.array(network.file.columns)[:, 0], own.columns.mean(0), atol=1e-4)
    last = own.rows(own.is_last)
    predicted = network.members(last.columns, last.floor)[0].mean(axis=0)
    probe = 1 - (1 - last.floor) / (1 + np.exp(-last.columns[:, 0]))
    assert np.abs(predicted - last.score).mean() < np.abs(probe - last.score).mean()


@pytest.mark.parametrize("changes", [{}, {"partition": "dirichlet:0.2"}, {"weight_average": 0.9}])
def test_more_clients_are_never_predicted_worse(changes):
    def predicted(n_ac, n_sc):
        plan = fedmoo_app.plan(num_partitions=40, n_ac=n_ac, n_sc=n_sc, **changes)
        return plan["chosen"]["predicted_accuracy"]

    assert predicted(4, 2) < predicted(15, 2) < predicted(15, 9) < predicted(40, 9) < 1
