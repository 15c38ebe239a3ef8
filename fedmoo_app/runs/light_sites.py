"""Whether a run's settings let sites do without torch. Each answer is KEY=VALUE, or empty."""

from collections.abc import Mapping

from fedmoo_app.base.registry import is_none, names_user_code
from fedmoo_app.codecs import CODECS
from fedmoo_app.protocol.exchange import Work
from fedmoo_app.settings import Settings
from fedmoo_app.tasks.networks.stacks import STACKS


def setting_that_needs_torch(settings: Settings) -> str:
    from fedmoo_app.runs.clashes import needs_of
    from fedmoo_app.stages.base import Need
    from fedmoo_app.strategies.scalarization import Scalarization
    from fedmoo_app.strategies.selectors import selector_class

    mix = Scalarization(settings.lambda_, settings.criteria, settings.scalarization)
    needs = {
        "scalarization": mix.alpha and settings.scalarization.strip() != "weighted-sum",
        "criteria": not mix.is_the_clients_own or mix.penalties() is None,
        "selector": Work.GRADIENT_NORM in selector_class(settings.selector).signals,
    }
    declared = {key: Need.TORCH in need for key, need in needs_of(settings).items()}
    return (
        setting_that_plainly_needs_torch(settings)
        or _first(needs, settings)
        or _first(declared, settings)
    )


def setting_that_plainly_needs_torch(settings: Settings) -> str:
    """Those that a light installation can tell by itself."""
    needs = {
        "task": settings.task != "classification",
        "model": settings.model not in STACKS,
        "trainable": settings.trainable.strip() != "all",
        "constraints": not is_none(settings.constraints),
        "correction": not is_none(settings.correction),
        "personalise": not is_none(settings.personalise),
        "augment": settings.augment,
        "privacy": settings.privacy == "sample",
        "baselines": settings.baselines,
        "codec": names_user_code(settings.codec, CODECS),
        "downlink-codec": names_user_code(settings.downlink_codec, CODECS),
        "device": settings.device == "cuda",
        "precision": settings.precision != "float32",
        "threads": settings.threads > 1,
    }
    return _first(needs, settings)


def _first(needs: Mapping[str, object], settings: Settings) -> str:
    config = settings.as_config()
    return next((f"{key}={config[key]}" for key, applies in needs.items() if applies), "")
