"""What all requests share."""

import asyncio

from cachetools import TTLCache

from proxy.accounting.books import Books
from proxy.background import Tasks
from proxy.compaction.engine import Engine
from proxy.compaction.run.hooks import Hooks
from proxy.config import Config
from proxy.exchange.admission import Admission
from proxy.history.memo import Memo
from proxy.server.outbound import Outbound
from proxy.store.store import Store

_TRUSTED_SECONDS = 600


class Service:
    def __init__(self, config: Config, store: Store) -> None:
        self.config = config  # replaced on reload
        self.settings = settings = config.settings  # as at start
        self.store = store
        self.tasks = Tasks("observing")
        self.books = Books(store, self.tasks)
        self.outbound = Outbound(settings)
        self.memo = Memo(settings.memo_bytes, settings.context_wrappers)
        self.admission = Admission(settings)
        self.engine = Engine(
            store.checkpoints,
            self.books,
            Hooks(self.outbound.call_webhook),
            wrappers=settings.context_wrappers,
            max_side_calls=settings.max_side_calls,
            lease_seconds=settings.lease_seconds,
            unused_after_seconds=settings.unused_after_seconds,
        )
        self.accepted_credentials: TTLCache[bytes, bool] = TTLCache(100_000, _TRUSTED_SECONDS)
        self.unfetchable_chains: TTLCache[str, bool] = TTLCache(10_000, _TRUSTED_SECONDS)
        self.is_ready = True
        self.stopping = asyncio.Event()
        self._watch_gauges()

    def _watch_gauges(self) -> None:
        metrics, store, settings = self.books.metrics, self.store, self.settings
        store.vault.on_answer = lambda operation, seconds: metrics.observe(
            "store_seconds", (operation,), seconds
        )
        metrics.watch("requests_in_flight", lambda: self.admission.requests)
        metrics.watch("requests_in_flight_limit", lambda: settings.max_requests)
        metrics.watch("in_flight_bytes", lambda: self.admission.bytes)
        metrics.watch("in_flight_limit_bytes", lambda: settings.max_bytes_in_flight)
        metrics.watch("compactions_running", lambda: len(self.engine.jobs.tasks))
        metrics.watch("unsaved_checkpoints", lambda: store.checkpoints.unsaved)
        metrics.watch("store_up", lambda: store.vault.is_up)
        metrics.watch("store_bytes", lambda: store.size)
        metrics.watch("tasks", lambda: len(asyncio.all_tasks()))
