"""What a transcript leaves out, made up from the usage that it recorded."""

from proxy.history.item import Item
from proxy.replay import stand_ins
from proxy.replay.meter import Meter
from proxy.replay.transcript import Call, Transcript, history_of
from proxy.responses import wire
from proxy.responses.body import read_body

_MOST_UNRECORDED_TOKENS = 50_000  # A wider gap is a history that the file lacks, not a list of tools.


def request_of(call: Call, tools: bytes = b"") -> bytes:
    """`input` comes last, so that each request extends the bytes of the one before."""
    fields = wire.join([b'"model":' + wire.dumps(call.model), call.fields[1:-1], tools])
    return b'{%s,"input":[%s]}' % (fields, b",".join([node.raw for node in history_of(call.input)]))


def unrecorded_tools(transcript: Transcript) -> bytes:
    """A `tools` field as large as the first call's recorded input exceeds what the file shows of it.

    Clients do not record their tools, and leaving them out would overstate what compaction removes.
    """
    first = transcript.calls[0]
    if not first.usage or any("tools" in wire.load_object(f) for f in {c.fields for c in transcript.calls}):
        return b""
    missing = first.usage.input - Meter().usage(read_body(request_of(first)), 0, output=0).input
    if not 0 < missing <= _MOST_UNRECORDED_TOKENS:
        return b""
    tool = {"type": "function", "name": "unrecorded", "description": stand_ins.filler(missing)}
    return b'"tools":' + wire.dumps([tool])


def output_tokens(call: Call) -> int:
    """Only recorded usage tells how much reasoning there was."""
    return call.usage.output if call.usage else sum(Item.read(node.raw).tokens for node in call.output)
