from pathlib import Path

import pytest
from harness import run_locally

from fedmoo_app.base.errors import DivergenceError, FedmooError
from fedmoo_app.cli.sites import federation_app
from fedmoo_app.runs.job import prepare
from fedmoo_app.settings import parse_settings


def test_numbers_may_arrive_as_text_or_as_the_other_kind_of_number():
    settings = parse_settings({"learning-rate": 1, "n-ac": "7", "priorities": 2, "seed": 3.0})
    assert (settings.learning_rate, settings.n_ac, settings.priorities, settings.seed) == (
        1,
        7,
        "2",
        3,
    )


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("lambda", 1, "less than 1"),
        ("lambda", "nan", "finite"),
        ("n-sc", 5, "4 clients"),
        ("n-ac", 0, "whole number"),
        ("batch-size", True, "true or false"),
        ("lamda", 0.5, "Did you mean lambda?"),
        ("dataset", "mnsit", ""),
        ("dataset", "absent.npz", ""),
        ("num-partitions", 5000, "samples"),
        ("model", "vgg", "lenet"),
        ("model", "user_code:wrong_width", "logits of shape (2, 10)"),
        ("model", "absent_module:build", "cannot be imported"),
        ("selector", "random", "uniform"),
        ("aggregator", "momentum:1", "[0, 1)"),
        ("scalarization", "max", "chebyshev"),
        ("criteria", "l3:0.1", "proximal"),
        ("criteria", "l2:-1", "coefficient"),
        ("criteria", "l2:abc", "coefficient"),
        ("criteria", "user_code:absent", "no function"),
        ("criteria", "user_code:vector_valued", "not a scalar"),
        ("criteria", "user_code:detached", "not differentiable"),
        ("criteria", "user_code:plain_float", "not differentiable"),
        ("criteria", "user_code:infinite", "not finite"),
        ("criteria", "user_code:kinked", "gradient that is not finite"),
        ("criteria", "l2:1e7", "must diverge"),
        ("objectives", "user_code:per_sample", "not a scalar"),
        ("objectives", "focal/focal/focal/focal/focal", "5 entries for 4 clients"),
        ("priorities", "0", "priority"),
    ],
)
def test_a_bad_setting_stops_before_training_with_its_key_value_and_an_example(
    settings_of, tmp_path, key, value, cause
):
    with pytest.raises(FedmooError) as caught:
        run_locally(settings_of(output_dir=str(tmp_path / "run"), **{key: value}), print)
    message = str(caught.value)
    assert message.startswith(f"{key}=")
    assert str(value).lower() in message.lower()
    assert cause in message
    assert "Example: " in message
    assert not (tmp_path / "run").exists()


def test_n_sc_above_n_ac_is_refused(settings_of):
    with pytest.raises(FedmooError, match="n-sc=3: is above n-ac=2"):
        prepare(settings_of(n_ac=2, n_sc=3), print)


def test_n_sc_above_what_exclusion_leaves_is_refused(settings_of):
    with pytest.raises(FedmooError, match="n-sc=2: is more than the 1 that excluded-clients"):
        prepare(settings_of(n_ac="auto", n_sc=2, excluded_clients="0,1,2"), print)


@pytest.mark.parametrize("stop", [{"target_accuracy": 0.3}, {"patience": 1}])
def test_a_stop_needs_validation_samples(settings_of, stop):
    with pytest.raises(FedmooError, match=r"validation-fraction=0\.1: gives no client"):
        prepare(settings_of(num_partitions=400, **stop), print)


def test_the_sgd_bound_is_exact(settings_of):
    # rate 0.5 * 2 * alpha 0.5 * (1 + 3) = 2
    bound = {"learning_rate": 0.5, "lambda_": 0.5}
    with pytest.raises(FedmooError, match="< 2, and this is 2 "):
        prepare(settings_of(**bound, criteria="l2:1,proximal:3"), print)
    prepare(settings_of(**bound, criteria="l2:1,proximal:2.99"), print)
    prepare(settings_of(**bound, criteria="l2:1,proximal:3", optimizer="adam"), print)


def test_divergence_names_its_cause_and_saves_no_model(settings_of, tmp_path):
    settings = settings_of(learning_rate=1e5, lambda_=0, output_dir=str(tmp_path / "run"))
    with pytest.raises(DivergenceError, match="learning-rate=100000"):
        run_locally(settings, print)
    assert not (tmp_path / "run" / "model.safetensors").exists()
    assert '"stop_reason": "diverged"' in (tmp_path / "run" / "summary.json").read_text()


def test_a_setting_is_not_taken_for_the_apps_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(FedmooError, match="'codec=lattice' is run config, and the folder comes"):
        federation_app(Path("codec=lattice"), ["sites=2"])
    assert not list(tmp_path.iterdir())
