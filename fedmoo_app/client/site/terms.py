"""A site has the last word: it checks the run, each request and each reply against its own terms.

It trusts no check that the server should have made. What a feature promises is declared by the
site's own copy of its stage, and enforced through `admitted`, `released` and
`stages.check_at_a_site`.
"""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace

from fedmoo_app.base.errors import FedmooError
from fedmoo_app.client.site.privacy_budget import SiteBudget
from fedmoo_app.client.stage import ClientStage
from fedmoo_app.data.clients.federation import DataSettings
from fedmoo_app.data.clients.outside import named_sites
from fedmoo_app.data.options import ReadOptions
from fedmoo_app.protocol.exchange import OF_TRAINING, WORK_SECONDS, Reply, Request, Work
from fedmoo_app.protocol.protection import UNNOISED_REFUSAL, Noising, Terms
from fedmoo_app.protocol.settings import HostSettings
from fedmoo_app.protocol.statistics import ScoreQuery
from fedmoo_app.records.conventions import USUAL_CONVENTIONS
from fedmoo_app.records.site_cards import ScoresSent
from fedmoo_app.records.site_config import SiteConfig

_WITHHELD: dict[ScoresSent, Work] = {
    "all": Work(0),
    "test": OF_TRAINING | Work.VALIDATE,
    "noised": OF_TRAINING | Work.VALIDATE | Work.TEST,
    "none": OF_TRAINING | Work.VALIDATE | Work.TEST,
}
_FAILED = "it failed; the SuperNode's own log says why"


def demands_privacy(config: SiteConfig) -> bool:
    return bool(config.privacy) or config.max_epsilon is not None


def scores_sent(config: SiteConfig, terms: Terms) -> ScoresSent:
    """Under privacy, exact scores need the site's own `scores`, or a site without terms."""
    if config.scores:
        return config.scores
    if not terms.privacy or (terms.exact_scores and not demands_privacy(config)):
        return "all"
    return "noised" if terms.privacy == "sample" else "none"


def is_test_client(config: SiteConfig, data: DataSettings) -> bool:
    return bool(named_sites(data.options.test_clients, [config.name]))


def tells_all(config: SiteConfig, terms: Terms) -> bool:
    """Whether exact figures of its training rows may leave the site."""
    return scores_sent(config, terms) == "all" and not terms.privacy


def check_terms(config: SiteConfig, host: HostSettings, data: DataSettings, run: str) -> None:
    """At every message, since each may bring other settings."""
    terms, options = host.terms, data.options
    if config.secure_aggregation and not terms.secure_aggregation:
        raise FedmooError("it demands secure-aggregation=true")
    if is_test_client(config, data) and (
        demands_privacy(config) or config.scores not in (None, "all")
    ):
        # The run's key would turn the rows that its terms protect into test rows.
        raise FedmooError(
            "test-clients asks for exact scores of all its rows, which its privacy, max-epsilon "
            "or scores forbids"
        )
    if demands_privacy(config):
        if not terms.privacy or config.privacy not in ("", terms.privacy):
            raise FedmooError(f"it demands privacy={config.privacy or 'sample or privacy=client'}")
        if terms.privacy_seed:
            raise FedmooError("it demands privacy, and a run with privacy-seed has none")
        if terms.delta > config.max_delta:
            limit = config.max_delta
            raise FedmooError(f"delta={terms.delta:g} is above its max-delta of {limit:g}")
    if terms.privacy != data.privacy or (terms.privacy and options.group_columns):
        raise FedmooError(UNNOISED_REFUSAL)
    if terms.privacy and not (0.01 <= terms.epsilon <= 1000 and 0 < terms.delta < 1):
        raise FedmooError(UNNOISED_REFUSAL)
    if terms.privacy and not options.is_private:
        # Only the site's own privacy file can allow this, whatever the server claims.
        is_allowed = data.inherited is not None
        if data.inherited and demands_privacy(config):
            shares = data.samples_per_client, data.validation_fraction
            keys = ascii((data.label_column, options, data.inherited.feature_names, shares))
            is_allowed = SiteBudget(config, terms).allows_exact_schema(run, keys)
        if not is_allowed:
            raise FedmooError(UNNOISED_REFUSAL)
    if options.is_private and demands_privacy(config):
        _check_subjects_are_its_own(config, options)
    if options.is_private and options.table.missing == "refuse" and not config.missing:
        raise FedmooError(
            "under privacy, missing=refuse would tell of a single row; a site may set it in its "
            "node config"
        )


def _check_subjects_are_its_own(config: SiteConfig, run: ReadOptions) -> None:
    """They are the protected unit and decide the test rows, so no key of the run may move them."""
    if run.conventions != USUAL_CONVENTIONS:
        raise FedmooError(UNNOISED_REFUSAL)
    for key, asked, own in (
        ("subject-column", run.subject_column, config.subject_column),
        ("columns", run.table.columns, config.columns),
        ("header-rows", run.table.header_rows, config.header_rows),
        ("encoding", run.table.encoding, config.encoding),
        ("sheet", run.table.sheet, config.sheet),
    ):
        if asked and not own:
            raise FedmooError(
                f"the run's {key} could change its test rows, or whose rows it protects together; "
                "a site with terms sets that key in its node config"
            )


def admitted(
    config: SiteConfig, terms: Terms, stages: Sequence[ClientStage], run: str, request: Request
) -> Request:
    """The part of the request that the site will do. Raises if it breaks the run's promises."""
    for stage in stages:
        request = stage.admit(request, run)
    noising, ((client, work),) = request.get(Noising), request.work.items()
    sent = scores_sent(config, terms)
    if sent == "none":
        request = request.without(ScoreQuery)
    if noising and Work.TRAIN in work and demands_privacy(config):
        SiteBudget(config, terms).take_turn(noising)
    work &= ~_WITHHELD[sent]
    allowed = {client: work if tells_all(config, terms) else work & ~Work.IMPORTANCE}
    return replace(request, work=allowed, withholds_loss=sent != "all")


def released(
    config: SiteConfig, terms: Terms, stages: Sequence[ClientStage], request: Request, reply: Reply
) -> Reply:
    """Built anew from the fields that may leave. A round that it could not train in is refunded."""
    is_void = (reply.lacks or reply.lacks_frozen) and Work.TRAIN in request.work[reply.client]
    if (noising := request.get(Noising)) and demands_privacy(config):
        budget, run = SiteBudget(config, terms), noising.run
        if is_void:
            budget.return_turn(run)
        if reply.noised_counts and (query := request.get(ScoreQuery)):
            budget.release(run, query.noise_multiplier, 0)
    if reply.failure and terms.privacy:
        logging.getLogger("fedmoo").error("%s", reply.failure)
        return Reply(reply.client, failure=_FAILED)
    sent = scores_sent(config, terms)
    is_open = tells_all(config, terms)
    declared = {name for stage in stages for name in stage.private_metrics}
    metrics = declared if terms.privacy else {WORK_SECONDS}
    group_statistics = {} if terms.privacy else reply.group_statistics
    return Reply(
        reply.client,
        update=reply.update,
        metrics={name: each for name, each in reply.metrics.items() if is_open or name in metrics},
        tallies={split: each for split, each in reply.tallies.items() if sent in ("all", split)},
        group_statistics={
            split: each for split, each in group_statistics.items() if sent in ("all", split)
        },
        noised_counts=reply.noised_counts,
        failure=reply.failure,
        lacks_frozen=reply.lacks_frozen,
        lacks=reply.lacks,
        state_tag=reply.state_tag,
        keyed=reply.keyed,
    )


@contextlib.contextmanager
def discreetly(terms: Terms) -> Iterator[None]:
    """Under privacy, the text of a foreign error stays on the site, since it may quote a sample."""
    try:
        yield
    except (FedmooError, ModuleNotFoundError):
        raise
    except Exception:
        if not terms.privacy:
            raise
        logging.getLogger("fedmoo").exception("This site failed.")
        raise FedmooError(_FAILED) from None
