"""One request as the metrics see it: how it ended, and where its time went."""

from dataclasses import dataclass, field
from time import perf_counter

from proxy.accounting.books import Books
from proxy.responses.errors import FirstAnswer, Refusal
from proxy.responses.reply import Reply

_BY_STATUS = {426: "refused", 500: "proxy_error", 502: "unreachable", 503: "overloaded", 504: "unreachable"}


@dataclass(slots=True)
class Visit:
    books: Books
    transport: str
    team: str
    route: str = "other"
    model: str = ""
    cohort: str = "on"
    outcome: str = "cancelled"  # until something else is known
    stalled: float = 0
    received_at: float = field(default_factory=perf_counter)
    forwarded_at: float = 0
    added: float = 0
    answered_at: float = 0

    def forwarding(self) -> None:
        if not self.forwarded_at:
            self.added = perf_counter() - self.received_at - self.stalled
        self.forwarded_at, self.answered_at = perf_counter(), 0

    def answering(self) -> None:
        self.answered_at = self.answered_at or perf_counter()

    def replied(self, reply: Reply, *, is_cut: bool = False) -> None:
        error = reply.error
        status = error.status if error else reply.status
        if error and error.is_too_large:
            self.outcome = "overflow"
        elif 400 <= status < 500:
            self.outcome = "throttled" if status == 429 else "client_error"
        else:
            self.outcome = "upstream_error" if error or is_cut or status >= 500 else "ok"

    def refused(self, refusal: Refusal) -> None:
        is_overflow = refusal.code == "context_length_exceeded"
        usual = "client_error" if isinstance(refusal, FirstAnswer) else "refused"
        self.outcome = "overflow" if is_overflow else _BY_STATUS.get(refusal.status, usual)

    def close(self) -> None:
        metrics, who = self.books.metrics, self.books.who(self.model, self.team, self.cohort)
        metrics.add("requests", (*who, self.route, self.transport, self.outcome))
        if self.stalled:
            metrics.observe("stall_seconds", who, self.stalled)
        if self.route == "responses" and self.answered_at:
            metrics.observe("added_latency_seconds", who, max(0, self.added))
            metrics.observe("first_byte_seconds", who, self.answered_at - self.forwarded_at)
            metrics.observe("upstream_seconds", who, perf_counter() - self.forwarded_at)
