"""Everything that routes share within one API process."""

from starlette.requests import HTTPConnection

from tokenspool_api.access.policy import Policy
from tokenspool_api.catalog import Catalog
from tokenspool_api.housekeeping import Housekeeping
from tokenspool_api.intake import Intake
from tokenspool_api.metrics.request_counts import RequestCounts
from tokenspool_api.relay import Relay
from tokenspool_shared.settings.api import ApiSettings
from tokenspool_shared.store.database import AsyncDatabase
from tokenspool_shared.store.fleet.access import AccessStore
from tokenspool_shared.store.fleet.store import FleetStore
from tokenspool_shared.store.fleet.totals import TotalsStore
from tokenspool_shared.store.jobs.store import JobStore
from tokenspool_shared.store.jobs.subscriber import Subscriber


class Services:
    def __init__(self, settings: ApiSettings) -> None:
        self.settings = settings
        self.database = AsyncDatabase(settings)
        self.subscriber = Subscriber(settings)
        self.jobs = JobStore(self.database)
        self.fleet = FleetStore(self.database)
        self.access = AccessStore(self.database)
        self.policy = Policy(self.access, settings)
        self.totals = TotalsStore(self.database)
        self.request_counts = RequestCounts(self.totals)
        self.catalog = Catalog(self.database, settings)
        self.intake = Intake(self.database, self.catalog, settings)
        self.relay = Relay(self.jobs, self.subscriber, settings.keep_alive)
        self.housekeeping = Housekeeping()


def services_of(request: HTTPConnection) -> Services:
    services: Services = request.app.state.services
    return services
