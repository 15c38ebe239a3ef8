"""A real site's answer to one request. Its state and its own model never leave it."""

import contextlib
from dataclasses import replace

from fedmoo_app.client.frozen_file import FrozenFile
from fedmoo_app.client.held_models import ModelFiles
from fedmoo_app.client.host import ClientHost, HostSettings
from fedmoo_app.client.kept_state import KeptState
from fedmoo_app.client.site_data import model_at, options_at
from fedmoo_app.data.federation import DataSettings, HostData
from fedmoo_app.protocol.exchange import ClientState, Reply, Request, Work
from fedmoo_app.records.run_folder import ModelDescription
from fedmoo_app.records.site_config import SiteConfig
from fedmoo_app.strategies.personalisation import LOCAL, PERSONAL


def answer_as_site(
    request: Request,
    data: HostData,
    config: SiteConfig,
    settings: HostSettings,
    reading: DataSettings,
    passing: ClientState,
) -> Reply:
    """Where the run does not keep state on disk, it is in `passing`, and in the reply."""
    (client,) = data.clients
    names = config.name, settings.model.model
    model = replace(settings.model, model=model_at(config, settings.model.model))
    own = replace(settings, model=model)
    host = ClientHost(own, data, frozen_file=FrozenFile(*names), model_files=ModelFiles(*names))
    kept = KeptState(request.state_tags.get(client, "")) if host.local.has_lasting_state else None
    with contextlib.closing(host):
        state = kept.state if kept else passing
        (reply,) = host.answer(replace(request, client_state={client: state}))
        if not (kept and (state := reply.client_state)):
            return reply
        if Work.PERSONALISE not in request.work[client]:
            tag = kept.keep(state, request.server_round)
        else:
            flat, task = host.backend.model, host.backend.task
            weights = state.get(PERSONAL)
            if weights is None:
                weights = flat.whole(host.downloaded(request.weights), state[LOCAL])
            description = ModelDescription(
                format=2,
                model=model.model,
                task=model.task,
                trainable=model.trainable,
                label_column=config.label_column or reading.label_column,
                table=options_at(config, reading.options).table,
                **data.dataset.schema.schema_fields(),
                **task.decision_fields(with_log_odds=True),
            )
            tag = kept.keep_model(flat, weights, description, request.server_round)
    return replace(reply, client_state={}, state_tag=tag)
