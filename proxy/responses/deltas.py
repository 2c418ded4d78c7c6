"""Knows a delta by its bytes. Nearly every event is one, and none can add to a Reply.

An event that is spelt in another way is merely parsed.
"""

import re

_OPENING = rb'\{"type": ?"response\.[a-z_.]+\.delta"'

# Of one event, as in a WebSocket's frame.
is_delta = re.compile(_OPENING).match
# Of whole server-sent events.
are_deltas = re.compile(rb"(?:(?:event: [a-z_.]++\n)?data: %s[^\n]*+\n\n)++" % _OPENING).fullmatch
