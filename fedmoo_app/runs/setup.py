"""Builds the parts of a run, and passes each one only the settings that it uses."""

import math
from dataclasses import dataclass, replace

import numpy as np

from fedmoo_app.base.cost import MEGABYTE, receivers
from fedmoo_app.base.errors import SettingError
from fedmoo_app.codecs.step_size import RateControlledStep, StepSize
from fedmoo_app.data.clients.costs import ClientCosts, load_costs
from fedmoo_app.data.clients.federation import Federation, most_credible
from fedmoo_app.privacy.clipping import refuse_running_statistics
from fedmoo_app.protocol.exchange import Work
from fedmoo_app.protocol.protection import Terms
from fedmoo_app.protocol.settings import CodecSettings, LocalSettings, ModelSettings
from fedmoo_app.runs.clashes import is_defended, needs_of, refuse_unmet, refuse_unvalidated
from fedmoo_app.runs.federations import simulated
from fedmoo_app.runs.planning.adapter import with_adapter
from fedmoo_app.runs.saved.warm_start import start_from
from fedmoo_app.server.downloads import DeltaDownlink, Downlink
from fedmoo_app.server.keys import Limits, StopSettings
from fedmoo_app.server.model import ServerModel
from fedmoo_app.server.overheads import Overheads
from fedmoo_app.server.pacing import Pace
from fedmoo_app.server.schedule import Schedule
from fedmoo_app.server.server import Rules, Server
from fedmoo_app.server.table_model import HistoryDownlink, TableModel
from fedmoo_app.settings import Settings
from fedmoo_app.stages import stages_for
from fedmoo_app.stages.base import Run
from fedmoo_app.stages.deadline import check_closing, over_selected
from fedmoo_app.stages.privacy.sampling import private_selector
from fedmoo_app.stages.privacy.stage import has_exact_scores
from fedmoo_app.strategies.aggregators import build_aggregator
from fedmoo_app.strategies.local_training import LocalTraining
from fedmoo_app.strategies.selectors import build_selector
from fedmoo_app.strategies.selectors.base import Selector
from fedmoo_app.strategies.selectors.enrolment import Admission, Clients, Enrolment
from fedmoo_app.strategies.selectors.measured import Measured
from fedmoo_app.strategies.update_path import SumsPath, UpdatePath
from fedmoo_app.tabular import LINEAR, TABLE_MODELS
from fedmoo_app.tabular.fitting import NEWTON_ROUNDS, Allowance
from fedmoo_app.tasks.metrics.threshold import ThresholdRule


@dataclass(frozen=True)
class Setup:
    """All of a run that does not depend on n_ac and n_sc, and that the planner works from."""

    settings: Settings
    federation: Federation
    admission: Admission
    costs: ClientCosts
    model: ServerModel
    path: UpdatePath
    schedule: Schedule
    overheads: Overheads

    @property
    def start_bytes(self) -> int:
        """What each client must be sent before it can take differences."""
        is_needed = self.path.sends_differences and not self.model.builds_start
        return is_needed * 4 * self.path.parameters

    def extra_bytes(self, n_sc: int) -> int:
        """What the stages usually add for a client that trains, beside its download and upload."""
        settings = self.settings
        return sum(
            stage.usual_bytes(settings.pick(stage.Config), self.model, self.path, n_sc)
            for stage in stages_for(settings.model, settings.trainer)
        )

    @property
    def enrolment_bytes(self) -> int:
        """All that each enrolled client is sent once."""
        return self.model.reference_bytes + self.model.frozen_download_bytes + self.start_bytes

    @property
    def byte_limit(self) -> float:
        """Of the budgets in bytes and in money, at the clients' mean price."""
        settings, price = self.settings, float(self.costs.price[self.admission.eligible].mean())
        bought = settings.budget_spend / price if price else 0
        return min(filter(None, (settings.megabytes, bought)), default=math.inf) * MEGABYTE

    def round_overhead(self, n_sc: int) -> int:
        """A client's bytes in a round of sums, beside those and the model."""
        exchanges = 2 if self.settings.secure_aggregation else 1
        return exchanges * self.overheads.exchange + self.extra_bytes(n_sc)

    def allowance(self, n_ac: int, n_sc: int, rounds: int) -> Allowance:
        """What the budget leaves a table's model for each client of a round."""
        assert isinstance(self.model, TableModel)
        overheads, is_masked = self.overheads, self.settings.secure_aggregation
        scores = overheads.final_scores(Work.VALIDATE | Work.TEST | overheads.ranking[1])
        once = overheads.exchange + scores + overheads.baselines() + len(self.model.start)
        left = self.byte_limit / (1 + overheads.surcharge) - overheads.opening - n_ac * once
        paid = min(rounds, NEWTON_ROUNDS) if self.settings.model == LINEAR else rounds
        # The whole pool downloads the model, which is about a quarter of the bytes.
        nbytes = left / (0.75 * n_sc + 0.25 * n_ac) - paid * self.round_overhead(n_sc)
        return Allowance(rounds, max(0, nbytes), is_masked * SumsPath.masked_bits(n_sc) / 8)

    def planned(self, settings: Settings) -> "Setup":
        """With a plan's keys, which change neither the data nor the model."""
        if settings is self.settings:
            return self
        refuse_unmet(needs_of(settings), settings, self.federation)
        model = self.model.with_training(LocalTraining(settings.pick(LocalSettings)))
        path, schedule = _traffic(settings, model, self.federation)
        return replace(self, settings=settings, model=model, path=path, schedule=schedule)

    def with_clients(self, federation: Federation) -> "Setup":
        """For the same model and schema."""
        settings, federation = self.settings, _with_bounded_weights(self.settings, federation)
        roster = federation.roster
        admission = Admission.of(roster, settings.required_clients, settings.excluded_clients)
        costs = load_costs(settings.client_costs, roster, settings.seed)
        overheads = replace(self.overheads, federation=federation)
        return replace(
            self, federation=federation, admission=admission, costs=costs, overheads=overheads
        )

    def selector(self, n_ac: int, n_sc: int, resumed_pool: Clients | None = None) -> Selector:
        settings, roster, costs = self.settings, self.federation.roster, self.costs
        admission, seconds = (
            self.admission,
            self.model.local.samples_trained(roster.sizes) / costs.speed,
        )
        if self.federation.late:
            # No selector would come to that pool by itself.
            is_enrolled = np.isin(np.arange(len(roster)), np.asarray(resumed_pool))
            admission = Admission(is_enrolled, is_enrolled)
        asked, closing = over_selected(settings, n_ac, n_sc)
        enrolment = Enrolment(
            roster,
            costs,
            admission,
            n_ac,
            asked,
            settings.seed,
            iid=self.federation.iid,
            presence=costs.availability if self.federation.data else np.ones(len(roster)),
            training_seconds=seconds,
            update_path=self.path,
            resumed_pool=resumed_pool,
            closing=closing,
            knows_times=self.federation.data is not None or costs.timed,
            extra_bytes=self.extra_bytes(asked) if closing else 0,
            measured=Measured(costs, seconds) if settings.measure_costs else None,
        )
        self.admission.check_counts(n_ac, n_sc)
        selector = build_selector(settings.selector, enrolment)
        check_closing(settings, selector, settings.selector)
        if not settings.privacy:
            return selector
        return private_selector(selector, settings.pick(Terms), self._stores_who_trained)

    def server(self, n_ac: int, n_sc: int, resumed_pool: Clients | None = None) -> Server:
        settings, selector = self.settings, self.selector(n_ac, n_sc, resumed_pool)
        terms, threshold = settings.pick(Terms), ThresholdRule.parse(settings.threshold)
        aggregator = build_aggregator(settings.aggregator, self.model.layout.shapes)
        if n_sc < aggregator.least_cohort:
            problem = f"is too few for aggregator={settings.aggregator} to outvote anyone"
            raise SettingError("n-sc", n_sc, problem, aggregator.least_cohort)
        run = Run(
            self.model,
            selector,
            aggregator,
            self.federation,
            self.schedule,
            threshold,
            terms,
            settings.quorum,
            settings.codec,
            bool(settings.init_from),
            self.allowance(n_ac, n_sc, settings.num_server_rounds)
            if isinstance(self.model, TableModel)
            else None,
        )
        for kind in stages_for(settings.model, settings.trainer):
            if stage := kind.build(settings.pick(kind.Config), run):
                run.stages.append(stage)
        rules = Rules(
            self.schedule,
            settings.pick(StopSettings),
            settings.pick(Limits),
            Pace(settings.upload_share, self.path) if settings.pace_mb else None,
            threshold,
            terms,
            keeps_start=settings.baselines or settings.pilot or self.path.sends_differences,
            overheads=self.overheads,
        )
        server = Server(self.model, selector, self.downlink(selector.enrolment), run.stages, rules)
        refuse_unvalidated(settings, self.federation, server.scorers.tolist())
        server.check_budget()
        return server

    @property
    def _stores_who_trained(self) -> bool:
        """As a client's state does."""
        personal = self.model.local.personalisation
        has_state = self.path.keeps or (personal and (personal.local or personal.pull is not None))
        return bool(has_state) and not self.settings.conventions.samples_despite_state

    def downlink(self, enrolment: Enrolment) -> Downlink:
        settings, n_ac = self.settings, enrolment.n_ac
        if isinstance(self.path, SumsPath):
            return HistoryDownlink(self.model, enrolment)
        if not self.path.sends_differences:
            return Downlink(self.path, settings.seed)
        if settings.pace_mb and self.path.steers_downloads:
            return DeltaDownlink(self.model, enrolment, RateControlledStep(settings.saved_step))
        staleness = n_ac / receivers(n_ac, enrolment.n_sc, settings.downlink)
        step = StepSize(self.path.downlink_codec.step, settings.saved_step, staleness)
        return DeltaDownlink(self.model, enrolment, step)


def set_up(settings: Settings, federation: Federation | None = None) -> Setup:
    """Without a federation, the clients are simulated from the settings' dataset."""
    federation = _with_bounded_weights(settings, federation or simulated(settings))
    settings, roster = with_adapter(settings, federation), federation.roster
    refuse_unmet(needs_of(settings), settings, federation)
    admission = Admission.of(roster, settings.required_clients, settings.excluded_clients)
    admission.check_counts(*settings.fixed_counts)
    costs = load_costs(settings.client_costs, roster, settings.seed)
    local = LocalTraining(settings.pick(LocalSettings))
    kind = TableModel if settings.model in TABLE_MODELS else ServerModel
    model = kind(settings.pick(ModelSettings), local, federation)
    refuse_running_statistics(settings.privacy, settings.model, model.layout)
    if settings.init_from:
        start_from(settings, model)
    is_on_the_wire = settings.ledger == "wire" or not (settings.ledger or federation.data)
    overheads = Overheads(
        model,
        federation,
        is_on=is_on_the_wire,
        limit=settings.megabytes * MEGABYTE,
        needs_exact_ranks=not ThresholdRule.parse(settings.threshold).is_argmax,
        is_private=bool(settings.privacy),
        has_baselines=settings.baselines,
        link=federation.link if is_on_the_wire else None,
    )
    path, schedule = _traffic(settings, model, federation)
    return Setup(settings, federation, admission, costs, model, path, schedule, overheads)


def _with_bounded_weights(settings: Settings, federation: Federation) -> Federation:
    """So that no client gains weight, or a place in the cohort, by what it claims."""
    if settings.privacy == "client":
        ceiling = float(federation.roster.importance.min())
    elif is_defended(settings):
        ceiling = most_credible(federation.roster.importance)
    else:
        return federation
    return replace(federation, roster=replace(federation.roster, ceiling=ceiling))


def _traffic(
    settings: Settings, model: ServerModel, federation: Federation
) -> tuple[UpdatePath, Schedule]:
    clients_score = settings.validation_fraction > 0 or not model.has_data
    clients_score &= not settings.privacy or has_exact_scores(settings.exact_scores, federation)
    schedule = settings.pick(Schedule, clients_score=clients_score and settings.eval_clients != 0)
    if isinstance(model, TableModel):
        # A history is as long in parts as whole, so a broadcast would save nothing.
        return SumsPath(is_masked=settings.secure_aggregation), schedule.replaced(
            downlink="selected"
        )
    # Masked updates have a packing of their own, which is no longer than float32.
    codec = "float32" if settings.secure_aggregation else settings.codec
    return UpdatePath(settings.pick(CodecSettings, codec=codec), model.layout), schedule
