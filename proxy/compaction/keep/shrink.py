"""Making single items smaller, always with a marker that says so."""

from collections.abc import Callable
from typing import Any

from proxy.compaction import prompts
from proxy.history.item import Item, total
from proxy.history.tokens import BLANK_IMAGE
from proxy.responses import wire
from proxy.responses.items import Kind, is_media

_TEXT_FIELDS = frozenset({"content", "output", "text", "stdout", "stderr", "input", "result", "diff", "logs"})
_HOLDERS = _TEXT_FIELDS | {"outputs", "results", "operation"}
_SMALLEST_CLIP = 48


def masked(item: Item, *, text: bool) -> Item:
    """Without its attachments and, if `text`, without its text."""
    changed = _rewritten(item, _mask if text else str, drop_media=True)
    return changed if changed.tokens < item.tokens else item


def clipped(item: Item, budget: int) -> Item:
    """With the middle of its texts removed, to about `budget` tokens. Attachments go last."""
    drop_media = item.hidden_tokens >= budget
    text_budget = budget if drop_media else budget - item.hidden_tokens
    share = text_budget / max(1, item.tokens - item.hidden_tokens)
    lengths: list[int] = []
    _rewrite(item.value(), lambda text: _note_length(text, lengths), drop_media=False)
    smallest = item
    for _ in range(8):
        if smallest.tokens <= budget:
            break
        share *= 0.9
        keep = _level(lengths, int(sum(lengths) * share))
        attempt = _rewritten(item, _clipper(keep), drop_media=drop_media)
        share *= min(1, budget / attempt.tokens)
        smallest = min(smallest, attempt, key=lambda candidate: candidate.tokens)
    return smallest


def squeezed(items: list[Item], budget: int, kinds: frozenset[Kind]) -> list[Item]:
    """Clip the largest items of these kinds to one size, until all of `items` fit `budget`."""
    soft = [item for item in items if item.kind in kinds]
    if total(items) <= budget or not soft:
        return items
    level = max(_SMALLEST_CLIP, _level([item.tokens for item in soft], budget - total(items) + total(soft)))
    return [clipped(item, level) if item.kind in kinds and item.tokens > level else item for item in items]


def _level(sizes: list[int], budget: int) -> int:
    """The largest cap under which `sizes` sum to at most `budget`."""
    for index, size in enumerate(sorted(sizes)):
        share = budget // (len(sizes) - index)
        if size > share:
            return max(0, share)
        budget -= size
    return max(sizes, default=0)


def _note_length(text: str, lengths: list[int]) -> str:
    lengths.append(len(text))
    return text


def _mask(text: str) -> str:
    return prompts.MASKED_OUTPUT if len(text) > len(prompts.MASKED_OUTPUT) else text


def _clipper(keep: int) -> Callable[[str], str]:
    def clip(text: str) -> str:
        marker = prompts.clipped(len(text) - keep)
        if len(text) <= keep + len(marker):
            return text
        return text[: keep - keep // 2] + marker + text[len(text) - keep // 2 :]

    return clip


def _rewritten(item: Item, change: Callable[[str], str], *, drop_media: bool) -> Item:
    value = item.value()
    if item.type == "image_generation_call":
        return item.changed_to(value | {"result": BLANK_IMAGE}) if drop_media and item.images else item
    if item.kind is Kind.REASONING:
        return item
    return item.changed_to(_rewrite(value, change, drop_media=drop_media))


def _rewrite(value: Any, change: Callable[[str], str], *, drop_media: bool) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, list):
        return [_rewrite(inner, change, drop_media=drop_media) for inner in value]
    if not isinstance(value, dict) or (is_media(value) and not drop_media):
        return value
    if value.get("type") == "computer_screenshot":  # The result must be a screenshot, so it gets a blank one.
        return {"type": "computer_screenshot", "image_url": f"data:image/png;base64,{BLANK_IMAGE}"}
    if is_media(value):
        return {"type": "input_text", "text": prompts.MASKED_MEDIA}
    changed = {
        name: _rewrite(inner, change, drop_media=drop_media) if name in _HOLDERS else inner
        for name, inner in value.items()
    }
    arguments = value.get("arguments")
    if isinstance(arguments, str) and (shorter := change(arguments)) != arguments:
        changed["arguments"] = wire.dumps({"clipped": shorter}).decode()  # Servers parse it as JSON.
    return changed
