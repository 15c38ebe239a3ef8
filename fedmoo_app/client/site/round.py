"""A real site's answer to one request. Its state and its own model never leave it."""

import contextlib
import json
from collections.abc import Sequence
from dataclasses import replace

from safetensors.torch import save

from fedmoo_app.backends.devices import torch_threads
from fedmoo_app.base.machine import usable_cores
from fedmoo_app.client.downloads import FrozenFile, ModelFiles
from fedmoo_app.client.host import ClientHost
from fedmoo_app.client.site.data import model_at, options_at
from fedmoo_app.client.site.kept_state import KeptState
from fedmoo_app.client.stage import ClientStage
from fedmoo_app.data.clients.federation import DataSettings, HostData
from fedmoo_app.protocol.exchange import LOCAL, PERSONAL, Reply, Request, Work
from fedmoo_app.protocol.settings import HostSettings
from fedmoo_app.records.checksum import with_checksum
from fedmoo_app.records.run_folder import DESCRIPTION, ModelDescription
from fedmoo_app.records.site_config import SiteConfig


def answer_as_site(
    request: Request,
    data: HostData,
    config: SiteConfig,
    settings: HostSettings,
    stages: Sequence[ClientStage],
    reading: DataSettings,
    kept: KeptState,
) -> Reply:
    """With torch. A state that the run could do without is left in the reply."""
    (client,) = data.clients
    names = config.name, settings.model.model
    model = settings.model.replaced(model=model_at(config, settings.model.model))
    own = replace(settings, model=model)
    with (
        torch_threads(settings.threads),
        contextlib.closing(
            ClientHost(
                own,
                data,
                stages,
                max(1, usable_cores() // settings.threads),
                frozen_file=FrozenFile(*names),
                model_files=ModelFiles(*names),
            )
        ) as host,
    ):
        (reply,) = host.answer(request)
        if not (host.local.has_lasting_state and (state := reply.client_state)):
            return reply
        if Work.PERSONALISE not in request.work[client]:
            tag = kept.keep(state, request.server_round)
        else:
            flat, task = host.backend.model, host.backend.task
            weights = state.get(PERSONAL)
            if weights is None:
                weights = flat.whole(host.downloaded(request.weights), state[LOCAL])
            options = options_at(config, reading.options)
            description = ModelDescription(
                format=4 if data.dataset.schema.inputs else 3,
                model=model.model,
                task=model.task,
                trainable=model.trainable,
                label_column=config.label_column or reading.label_column,
                table=options.table,
                dropped_keys=options.drop_columns if data.dataset.is_lazy else "",
                conventions=reading.options.conventions,
                **data.dataset.schema.schema_fields(),
                **task.decision_fields(with_log_odds=True),
            )
            flat.load(weights)
            metadata = {
                DESCRIPTION: json.dumps(description.plain()),
                "round": str(request.server_round),
            }
            content = with_checksum(save(flat.state_dict(), metadata))
            tag = kept.keep_model(content, request.server_round)
    return replace(reply, client_state={}, state_tag=tag)
