"""A note of ours at the end of a history that is otherwise unchanged."""

from proxy.compaction import prompts
from proxy.compaction.keep import shrink
from proxy.compaction.keep.layout import Draft
from proxy.compaction.keep.scene import Scene
from proxy.history.item import Item
from proxy.responses.items import message


def with_notice(strategy: str, scene: Scene, text: str, window: int) -> Draft:
    """The same history, and a notice that then keeps its place. It must fit above the hard cap."""
    notice = shrink.clipped(Item.of(message("developer", prompts.notice(text))), max(64, window // 20))
    return Draft(strategy, [*scene.past, notice], scene.fresh)
