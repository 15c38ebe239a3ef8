"""Whether a run's settings let sites do without torch. Each answer is KEY=VALUE, or empty."""

from collections.abc import Mapping

from fedmoo_app.base.registry import names_user_code
from fedmoo_app.codecs import CODECS
from fedmoo_app.settings import Settings
from fedmoo_app.stages import stages_for
from fedmoo_app.stages.base import Need
from fedmoo_app.tabular import TABLE_MODELS
from fedmoo_app.tasks.networks.stacks import STACKS


def plain_needs(settings: Settings) -> dict[str, Need]:
    """The part of `clashes.needs_of` that can be found without torch."""
    beyond_the_kernels = {
        "task": settings.task != "classification",
        "model": settings.model not in STACKS,
        "trainable": settings.trainable.strip() != "all",
        "augment": settings.augment,
        "baselines": settings.baselines,
        "codec": names_user_code(settings.codec, CODECS),
        "downlink-codec": names_user_code(settings.downlink_codec, CODECS),
        "device": settings.device == "cuda",
        "precision": settings.precision != "float32",
        "threads": settings.threads > 1,
    }
    needs = {key: Need.TORCH for key, applies in beyond_the_kernels.items() if applies}
    for stage in stages_for(settings.model, settings.trainer):
        for key, need in stage.needs(settings.pick(stage.Config)).items():
            needs[key] = needs.get(key, Need(0)) | need
    return needs


def setting_that_plainly_needs_torch(settings: Settings) -> str:
    """One that a light installation can tell by itself."""
    return setting_that_needs_torch(settings, plain_needs(settings))


def setting_that_needs_torch(settings: Settings, needs: Mapping[str, Need]) -> str:
    if settings.model in TABLE_MODELS:
        return ""
    config = settings.as_config()
    return next((f"{key}={config[key]}" for key in needs if Need.TORCH in needs[key]), "")
