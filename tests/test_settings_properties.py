import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedmoo_app.base.errors import FedmooError, SettingError
from fedmoo_app.settings import DEFAULTS, parse_settings
from fedmoo_app.strategies.selectors.enrolment import Admission

SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=400)
SCALARS = st.booleans() | st.integers() | st.floats()
VALUES = SCALARS | SCALARS.map(str) | st.text(max_size=8) | st.sampled_from([*DEFAULTS.values()])
COUNTS = st.integers(1, 9) | st.just("auto")


@SEEDED
@given(st.sampled_from(list(DEFAULTS)), VALUES)
def test_a_value_is_refused_by_its_key_or_survives_storage(key, value):
    try:
        parsed = parse_settings({key: value})
    except SettingError as error:
        assert str(error).startswith(f"{key}=")
        parse_settings({key: error.args[3]})
        return
    config = parsed.as_config()
    assert parsed.changed().keys() <= {key}
    assert parse_settings(json.loads(json.dumps(config, allow_nan=False))).as_config() == config
    assert parse_settings({name: str(each) for name, each in config.items()}).as_config() == config


@SEEDED
@given(st.text(max_size=12).filter(lambda key: key not in DEFAULTS), VALUES)
def test_an_unknown_key_is_refused(key, value):
    with pytest.raises(FedmooError, match="unknown key"):
        parse_settings({key: value})


@SEEDED
@given(COUNTS, COUNTS, st.integers(1, 9))
def test_counts_must_be_in_order(n_sc, n_ac, clients):
    parsed = parse_settings({"n-sc": n_sc, "n-ac": n_ac})
    admission = Admission(np.zeros(clients, bool), np.ones(clients, bool))
    counts = [count for count in (n_sc, n_ac, clients) if count != "auto"]
    if counts == sorted(counts):
        admission.check_counts(*parsed.fixed_counts)
    else:
        with pytest.raises(SettingError):
            admission.check_counts(*parsed.fixed_counts)


@pytest.mark.parametrize(
    ("key", "value", "hint"),
    [
        ("lamda", 0.5, "Did you mean lambda? Example: lambda=0.5"),
        ("Learning_Rate", "fast", "Did you mean learning-rate? Example: learning-rate=0.05"),
        ("rounds", 7, "Did you mean num-server-rounds? Example: num-server-rounds=7"),
        ("dp-epsilon", 3, "Did you mean epsilon? Example: epsilon=3"),
        ("pilots", 3, "Did you mean pilot? Example: pilot=false"),
        *((key, 3, "The keys are dataset") for key in ("dp-noise", "nesterov", "workers", "tpu")),
    ],
)
def test_an_unknown_key_gets_a_guess_only_if_it_is_close_and_an_example_that_works(
    key, value, hint
):
    with pytest.raises(FedmooError) as raised:
        parse_settings({key: value})
    assert hint in str(raised.value)
    assert ("Did you mean" in str(raised.value)) == ("Did you mean" in hint)
