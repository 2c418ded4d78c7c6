"""Images and files as parts of a function's output, which takes fewer types than a history holds."""

from proxy.history.tokens import ITEM_OVERHEAD, measure_item
from proxy.responses.items import IMAGE_TYPES
from proxy.responses.wire import Json

_IMAGE_FIELDS = ("image_url", "file_id", "detail")
_FILE_FIELDS = ("file_id", "file_data", "file_url", "filename", "detail")


def as_part(media: Json) -> Json | None:
    """None for audio and video."""
    if media["type"] in IMAGE_TYPES:
        return {"type": "input_image"} | {name: media[name] for name in _IMAGE_FIELDS if media.get(name)}
    if media["type"] == "input_file":
        return {"type": "input_file"} | {name: media[name] for name in _FILE_FIELDS if media.get(name)}
    return None


def cost(part: Json) -> int:
    return measure_item({"output": [part]}).tokens - ITEM_OVERHEAD


def within(part: Json, room: int) -> Json | None:
    """The part, or else the same image at the best detail that fits."""
    coarser = [part | {"detail": detail} for detail in ("high", "low") if part["type"] == "input_image"]
    return next((choice for choice in [part, *coarser] if cost(choice) <= room), None)
