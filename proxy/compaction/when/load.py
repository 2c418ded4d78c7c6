"""What a provider may limit besides tokens: a request's bytes, images and items."""

import sys
from typing import NamedTuple

from proxy.compaction.when.measure import Position
from proxy.history.outline import History

_IMAGE_TYPES = (b'"input_image"', b'"computer_screenshot"')  # Inside a text, the quotes are escaped.
UNLIMITED = sys.maxsize


class Load(NamedTuple):
    bytes: int = UNLIMITED
    images: int = UNLIMITED
    items: int = UNLIMITED

    def exceeds(self, most: "Load") -> bool:
        return self.bytes > most.bytes or self.images > most.images or self.items > most.items

    def halved(self) -> "Load":
        """What a cut aims for, so that the next is some way off."""
        return Load(*(max(1, most // 2) for most in self))


def images_in(data: bytes, start: int = 0, end: int = UNLIMITED) -> int:
    return sum(data.count(name, start, end) for name in _IMAGE_TYPES)


def load_of(history: History, position: Position, *, counts_images: bool = True) -> Load:
    """As the request would go upstream. Only the images take a scan."""
    body, leading, checkpoint = history.body, history.outline.leading, position.checkpoint
    ours = [checkpoint, *[hidden.steps for hidden in position.hidden]] if checkpoint else []
    size, items = len(body.data), len(history)
    if checkpoint:
        size -= len(body.run(leading, position.covered))
        items -= position.covered - leading
    for each in ours:
        size += len(each.replacement) + len(each.declaration) + 100
        items += len(each.origins) + 1
    if not counts_images:
        return Load(size, 0, items)
    start, end = (body.ends[count - 1] if count else 0 for count in (leading, position.covered))
    images = images_in(body.data, 0, start) + images_in(body.data, end)
    return Load(size, images + sum(images_in(each.replacement) for each in ours), items)
