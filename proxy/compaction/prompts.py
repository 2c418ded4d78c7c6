"""Every word that the proxy puts in front of a model."""

from proxy.responses.items import NOTICE_MARKER, RECALL_TOOL, SUMMARY_MARKER

HEADING = "CONTEXT CHECKPOINT SUMMARY"

# Short, because it must also fit beside a history in a 2,000-token window.
_SUMMARY_PROMPT = f"""\
Pause the task and call no tools. The conversation above is about to be replaced by a handoff \
that you write now, for a model that must carry on without it. Use this form:

{HEADING}
PREVIOUSLY: work done, decisions with their reasons, findings, dead ends. Fold in any earlier \
summary. Say which user requests are finished.
PARKED TASKS: work promised or interrupted, and where it stands.
CURRENT TASK: the goal, the user's constraints, progress, and the very next step or check.

Copy delicate state exactly: running jobs, sub-agents, plans, identifiers, paths, command output \
still needed. Do not restate instructions or the environment."""

_HANDOFF_INTRODUCTION = (
    "Earlier turns were condensed to save room. User messages above are history: act only on those "
    "that this handoff leaves open. Any turns below it are the most recent, unchanged."
)
_HANDOFF_END = "</context_checkpoint>"

# Plain ASCII, so that it can be taken out of a replacement's bytes where the tool is not there.
RECALL_OFFER = (
    f"Nothing that was left out is lost: call {RECALL_TOOL} to search it, or to read items by their "
    "handles, such as #12. A file may have changed since."
)

RESET_REMINDER = (
    "This context window is nearly full and will soon be cleared, with no summary. "
    "Save what you will need to durable notes now, then carry on."
)
DROPPED_NOTE = "The oldest turns were removed, without a summary, to fit the context window."
MASKED_OUTPUT = "[Old tool output removed to save room. Run the tool again if you need it.]"
MASKED_MEDIA = "[Attachment removed to save room.]"


def summary_request(override: str, max_tokens: int) -> str:
    # A third of the budget, in words: identifiers take several tokens each, and models overshoot.
    return override or f"{_SUMMARY_PROMPT} Write at most {max_tokens // 3} words."


def handoff(summary: str, ledger: str) -> str:
    heading = "" if HEADING in summary else HEADING
    return "\n".join(
        filter(None, (SUMMARY_MARKER, _HANDOFF_INTRODUCTION, heading, summary, ledger, _HANDOFF_END))
    )


def notice(text: str) -> str:
    return f"{NOTICE_MARKER}\n{text}\n</context_notice>"


def clipped(characters: int) -> str:
    return f"\n[... {characters} characters clipped to fit the context window ...]\n"
