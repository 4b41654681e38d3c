"""A real site's data and model, as one run needs them."""

from dataclasses import dataclass
from functools import cached_property

from fedbloom.data.holdings import Findings, Holdings
from fedbloom.data.schema import Schema
from fedbloom.experiment import Experiment
from fedbloom.method import method_for
from fedbloom.node.site import Site
from fedbloom.privacy.budget import Budget
from fedbloom.settings import Settings
from fedbloom.tasks import consensus
from fedbloom.tasks.survey import survey
from fedbloom.tasks.task import Task


@dataclass(frozen=True)
class Loaded:
    """A site's data and model. They are loaded when they are needed, and serve an equal one too."""

    site: Site
    settings: Settings
    client: int
    schema: Schema | None = None
    version: object = None  # of whatever else they depend on

    def holdings(self) -> Holdings:
        return Holdings() if self.settings.task else self.data.holdings()

    def findings(self) -> Findings:
        if self.settings.task:
            return self.counts
        return self.data.findings(self.schema)

    def check_budget(self, patients: int) -> None:
        if steps := method_for(self.settings).private_steps(patients):
            self.budget.check(steps)

    @property
    def budget(self) -> Budget:
        return Budget.of(self.site.state, self.site.dp_budget, self.settings.dp_delta)

    @cached_property
    def counts(self) -> Findings:
        return consensus.counted(self.experiment.workload.patients(self.client), self.settings)

    @cached_property
    def data(self) -> consensus.SiteData:
        return consensus.SiteData(self.site.data, self.client, self.settings, self.schema)

    @cached_property
    def experiment(self) -> Experiment:
        experiment = Experiment(self.settings, self._task)
        if self.settings.task:
            data = experiment.workload.all_data(self.client)
            experiment.workload.survey = survey(lambda _: data, 1, None)
        return experiment

    def _task(self, settings: Settings) -> Task:
        if self.schema:
            return self.data.task(settings, self.schema)
        return consensus.own_task_at_site(settings, self.site.data)
