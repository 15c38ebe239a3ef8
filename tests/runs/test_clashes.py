from dataclasses import replace

import pytest
from harness import simulated

from fedmoo_app.base.errors import SettingError
from fedmoo_app.runs.clashes import needs_of, refuse_unmet


@pytest.mark.parametrize(("key", "value"), [("criteria", "reference:1"), ("selector", "filfl")])
def test_what_needs_the_servers_own_samples_is_refused_with_sites(settings_of, key, value):
    settings = settings_of(**{key: value})
    federation = simulated(settings)
    refuse_unmet(needs_of(settings), settings, federation)
    with pytest.raises(SettingError, match=f"^{key}=.*with sites it has none"):
        refuse_unmet(needs_of(settings), settings, replace(federation, data=None))
