"""Whether an edit quotes lines that the model could not see, and what it would have had to read first."""

import json
from bisect import bisect_right
from dataclasses import dataclass

from proxy.history.quotes import quoted_lines
from proxy.responses.body import Body
from proxy.responses.wire import Json

ASKING_TOKENS = 40  # of a call that only reads


@dataclass(slots=True, frozen=True)
class Edits:
    count: int = 0  # that quote lines which the whole history holds
    out_of_view: int = 0  # of those, the ones with any such line missing from what was sent
    to_read: tuple[int, ...] = ()  # indexes in the whole history; `History.size` measures them


def edits_in(output: list[Json], whole: Body, sent: bytes) -> Edits:
    """`output` answered `sent`, which stood for `whole`. A line is read from the newest item that has it."""
    count = out_of_view = 0
    to_read: dict[int, bytes] = {}
    for item in output:
        spelt = [_spellings(line) for line in quoted_lines(item)]
        known = [(forms, index) for forms in spelt if (index := _newest_with(forms, whole)) is not None]
        missing = [(forms, index) for forms, index in known if not any(form in sent for form in forms)]
        count += bool(known)
        out_of_view += bool(missing)
        for forms, index in missing:
            if not any(form in raw for raw in to_read.values() for form in forms):
                to_read[index] = bytes(whole.item(index))
    return Edits(count, out_of_view, tuple(sorted(to_read)))


def _spellings(line: str) -> set[bytes]:
    """As JSON holds it, and as JSON within a string does."""
    once = {json.dumps(line, ensure_ascii=only_ascii)[1:-1] for only_ascii in (False, True)}
    twice = {json.dumps(form, ensure_ascii=False)[1:-1] for form in once}
    return {form.encode(errors="replace") for form in once | twice}


def _newest_with(forms: set[bytes], whole: Body) -> int | None:
    if not whole.ends:
        return None
    at = max(whole.data.rfind(form, whole.fields["input"][0], whole.ends[-1]) for form in forms)
    return None if at < 0 else bisect_right(whole.ends, at)
