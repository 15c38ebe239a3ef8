import pytest
from dp_accounting.pld.privacy_loss_mechanism import GaussianPrivacyLoss

from fedmoo_app.privacy.gaussian import gaussian_epsilon, gaussian_noise


@pytest.mark.parametrize("delta", [1e-10, 1e-5, 0.1])
@pytest.mark.parametrize("epsilon", [0.01, 1, 8, 300])
def test_the_noise_gives_its_delta_by_the_library_and_its_epsilon_back(epsilon, delta):
    noise = gaussian_noise(epsilon, delta)
    assert GaussianPrivacyLoss(noise).get_delta_for_epsilon(epsilon) == pytest.approx(
        delta, 1e-6, 0
    )
    assert gaussian_epsilon(noise, delta) == pytest.approx(epsilon, 1e-9)


def test_enough_noise_costs_nothing_and_hardly_any_does_not_overflow():
    assert gaussian_epsilon(1e6, 1e-5) == 0
    assert gaussian_epsilon(1e-4, 1e-5) == pytest.approx(0.5e8 + 4.265e4, 1e-6)


def test_no_noise_or_no_delta_proves_nothing():
    assert gaussian_epsilon(0, 1e-5) == gaussian_epsilon(1, 0) == float("inf")
