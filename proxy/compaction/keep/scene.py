"""A request laid open for compaction: what may be replaced, and what must follow unchanged."""

from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from proxy.compaction.keep import ledger as ledgers
from proxy.compaction.keep.declaring import as_item, declaration_after
from proxy.compaction.keep.hidden import items_from, replacement_of, with_whole_calls
from proxy.compaction.records import Ledger
from proxy.compaction.when.measure import Position, count_context_fields
from proxy.history import cuts
from proxy.history.fingerprint import meaning
from proxy.history.item import Item, total
from proxy.history.outline import History
from proxy.responses.items import FROM_MODEL, HANDOFFS, STATE_TYPES, WRAPPERS, Kind

# Tokenizers differ by this much at most; a larger gap is not a matter of counting.
_MAX_SCALE = 3.0
_LEAST_IMAGE_TOKENS = 85


@dataclass(slots=True)
class Scene:
    leading: list[Item]
    past: list[Item]  # as they go upstream: the base's replacement, then the client's items up to the cut
    fresh: list[Item]  # after the cut
    covered: int  # how many of the client's items lie before the cut
    inherited: int  # how many of `past` are the base's replacement
    fixed: int  # tokens of instructions, tools and leading context
    scale: float  # the provider's tokens for each of ours
    ledger: Ledger
    wrappers: tuple[str, ...] = WRAPPERS
    declaration: bytes = b""  # the recall tool, if the replacement is to offer it
    declaring: int = 0  # its tokens
    declared: int = 0  # the part of `fixed` that is the base's declaration
    spare: int = 0  # tokens beyond the target that the user's messages may take
    answered: int = field(init=False)  # where the input that the model has not yet seen begins in `past`
    unseen_step: int = field(init=False)  # where the step begins whose results it has not seen, or the end

    def __post_init__(self) -> None:
        """Reads all of `past`, so make a scene off the event loop."""
        past = self.past
        self.answered = _after_last_output(past)
        results = [i for i in range(self.answered, len(past)) if past[i].kind is Kind.RESULT]
        self.unseen_step = (
            max(at for at in cuts.cut_points(past) if at <= results[0]) if results else len(past)
        )

    @property
    def can_recall(self) -> bool:
        """The model will be able to get back what is left out."""
        return bool(self.declaration)

    @property
    def fixed_after(self) -> int:
        return self.fixed - self.declared + self.declaring

    @property
    def size(self) -> int:
        return total(self.past) + total(self.fresh)

    @property
    def irreducible(self) -> int:
        """The tokens that no compaction shortens: the fixed context, and later items that carry state."""
        state = [i for i in self.past + self.fresh if i.type in STATE_TYPES and i.kind is Kind.CONTEXT]
        return self.fixed + sum({meaning(item.value()): item.tokens for item in state}.values())

    @property
    def has_new_input(self) -> bool:
        return any(item.kind is Kind.USER for item in self.past[self.answered :] + self.fresh)

    @property
    def progress(self) -> int:
        return total(self.past[self.inherited :])

    def scale_to(self, measured: int, ours: int) -> None:
        self.scale = min(_MAX_SCALE, max(1 / _MAX_SCALE, measured / max(1, ours)))


def read_scene(
    history: History,
    position: Position,
    *,
    is_afresh: bool,
    measured: int | None,
    wrappers: tuple[str, ...],
    ledger_paths: int | None,
    can_recall: bool,
    size_of: Callable[[str], int | None],
    unsettled: int = 0,
    most_unsettled_tokens: int = 0,
) -> Scene:
    """Tokenizes, so call it off the event loop. `is_afresh`: from the client's items alone.

    The last `unsettled` items may yet change, so the cut comes before them unless they are too large.
    With no `ledger_paths`, as for a trim, reading for the ledger is left to a later compaction.
    """
    base, hidden = (None, ()) if is_afresh else (position.checkpoint, position.hidden)
    start = position.covered if base else history.outline.leading
    leading = [history.item(index) for index in range(history.outline.leading)]
    items = replacement_of(base, wrappers, history) if base else []
    inherited = len(items)
    history.sample_sizes(start)
    own, hidden_end = items_from(history, start, hidden, wrappers)
    items += own
    cuts.settle_kinds(items)
    declared = base.declaration_tokens if base else 0
    fixed = count_context_fields(history) + total(leading) + declared
    _size_the_unseen(items, size_of, (measured or 0) - fixed)
    if measured:
        _size_the_images(items, measured - fixed)

    # What follows the cut is the client's own, item for item.
    earliest = inherited + max(hidden_end, position.covered - start)
    cut = _find_cut(items, earliest, len(items) - unsettled)
    if unsettled and (cut == earliest or total(items[cut:]) > most_unsettled_tokens):
        cut = _find_cut(items, earliest, len(items))
    ledger = _ledger_after(base.ledger if base else Ledger(), items[:cut], inherited, history, ledger_paths)
    covered = len(history) - (len(items) - cut)
    scene = Scene(leading, items[:cut], items[cut:], covered, inherited, fixed, 1.0, ledger, wrappers)
    scene.declared, scene.declaration = declared, declaration_after(base) if can_recall else b""
    scene.declaring = Item.read(as_item(scene.declaration)).tokens if can_recall else 0
    if measured:
        scene.scale_to(measured, fixed + scene.size)
    return scene


def _ledger_after(
    old: Ledger, past: list[Item], inherited: int, history: History, paths: int | None
) -> Ledger:
    if paths is None:
        first = next((item.handle for item in past[inherited:] if item.handle), 0)
        return replace(old, unread_from=old.unread_from or first)
    start = next((at for at in range(inherited) if past[at].handle >= old.unread_from > 0), inherited)
    unread = with_whole_calls(past[start:inherited], history) + past[inherited:]
    return ledgers.updated(replace(old, unread_from=0), unread, paths)


def _size_the_unseen(items: list[Item], size_of: Callable[[str], int | None], measured: int) -> None:
    """References take the size that we saw; they and files share what reported usage leaves over."""
    for item in items:
        if item.type == "item_reference" and (known := size_of(item.id)) is not None:
            item.tokens += known
            item.unmeasured = False
    unknown = [item for item in items if item.unmeasured]
    left_over = max(0, measured - total(items))
    for item in unknown:
        item.tokens += left_over // len(unknown)


def _size_the_images(items: list[Item], measured: int) -> None:
    """We only guess what an image costs. Where the provider counted less in all, the images give way."""
    pictured = [item for item in items if item.images and item.hidden_tokens]
    guessed = sum(item.hidden_tokens for item in pictured)
    if pictured and (excess := total(items) - measured) > 0:
        for item in pictured:
            less = min(-(-excess * item.hidden_tokens // guessed), item.hidden_tokens - _LEAST_IMAGE_TOKENS)
            item.tokens, item.hidden_tokens = item.tokens - less, item.hidden_tokens - less


def _after_last_output(items: list[Item]) -> int:
    outputs = (i for i in range(len(items), 0, -1) if items[i - 1].kind in FROM_MODEL | HANDOFFS)
    return next(outputs, 0)


def _find_cut(items: list[Item], earliest: int, latest: int) -> int:
    """After the last closed step. Trailing input and context are never covered: they may differ next time."""
    ends = (at for at in reversed(cuts.cut_points(items)) if earliest < at <= latest)
    return next((at for at in ends if items[at - 1].kind in FROM_MODEL | {Kind.RESULT}), earliest)
