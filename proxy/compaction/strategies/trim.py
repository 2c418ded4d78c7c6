"""`trim`: pointers for old results, whenever that pays. Where it cannot make room, it masks."""

from dataclasses import replace

from proxy.compaction.keep.draft import Draft
from proxy.compaction.keep.instructions import every_instruction
from proxy.compaction.keep.payback import trim_if_it_pays
from proxy.compaction.strategies.mask import MASK
from proxy.compaction.strategies.side_calls import Compaction
from proxy.compaction.when.rent import Situation

TRIM = replace(MASK, name="trim")


def trimmed(compaction: Compaction, now: Situation) -> Draft | None:
    """None unless it pays. Tokenizes, so call it off the event loop."""
    scene = compaction.scene
    items = scene.past + scene.fresh
    if not (trim := trim_if_it_pays(now, items, every_instruction(items).__contains__)):
        return None
    compaction.report.why = trim.why
    draft = Draft(TRIM.name, trim.items, tally=trim.tally)
    draft.cut_before(scene.fresh)
    return draft
