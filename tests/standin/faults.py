"""Misbehaviour that a test orders in advance."""

from tests.standin.refusals import Refusal, error_body

COMPACTION_KINDS = {"no_compaction_item", "two_compaction_items"}
KINDS = {"status", "cut", "end_early", "stall", "rubbish", "incomplete", "failed", *COMPACTION_KINDS}


class Fault:
    """Spoils the next `times` requests that carry a prompt, or with `path=`, those to that path.

    status      status=500, body (dict, text or bytes), headers
    cut         drops the connection `after` N events; by default before the last
    end_early   the same, but ends cleanly
    stall       waits `seconds`, before the headers or `after` N events
    rubbish     a 200 whose body is neither JSON nor events
    incomplete  reason="max_output_tokens"
    failed      code="server_error", message
    """

    def __init__(self, kind, on="any", times=1, **details):
        if kind not in KINDS or on not in ("side", "client", "any"):
            raise ValueError(f"unknown fault: {kind} on {on}")
        self.kind, self.on, self.times, self.details = kind, on, times, details
        self.after = details.get("after", details.get("events"))

    def matches(self, call):
        if self.times <= 0 or self.on == ("client" if call.side else "side"):
            return False
        if self.kind in COMPACTION_KINDS:
            return call.asks_for_compaction
        return call.path == self.details["path"] if "path" in self.details else call.has_prompt

    def as_refusal(self):
        status = self.details.get("status", 500)
        default = error_body("The server had an error while processing your request.", type="server_error")
        body = self.details.get("body", default)
        return Refusal("fault", status=status, body=body, headers=self.details.get("headers"))


def take_fault(faults, call, *, only=KINDS):
    """Faults apply in order: one that cannot be applied yet holds back those behind it."""
    fault = next((fault for fault in faults if fault.matches(call)), None)
    if fault is None or fault.kind not in only:
        return None
    fault.times -= 1
    if fault.times <= 0:
        faults.remove(fault)
    return fault
