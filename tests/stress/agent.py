"""A client's history, and everything that a user does to one. No I/O."""

import copy
import itertools
import random
from dataclasses import dataclass, field

from tests.stress.records import CONTENT, CREDENTIAL, FORGERY, marks_in
from tests.stress.witness import WINDOWS, WITHOUT_RECALL
from tests.support.agent import TOOL, user, words

STYLES = ("resending", "chained", "websocket")
HABITS = ("", "", "reminds", "prunes")
KEYS = tuple(f"Bearer {CREDENTIAL}-{name}" for name in ("one", "two"))
ENVIRONMENT = "<environment_context>"
_AWKWARD = ("", ' "input":[{"a":1}]} ', " naïve 😀 \\ \u2028 ", "\n\ndata: {}\n\n")
_REMINDER = "<system-reminder>Be brief.</system-reminder>"
_serial = itertools.count(1)


def styles_for(provider):
    return STYLES[: 2 + provider.websocket] if provider.chains == "kept" else STYLES[:1]


@dataclass
class Trail:
    """What last went upstream for a branch, and all the handoffs that ever did."""

    length: int = 0  # of the client's history then
    digests: list = field(default_factory=list)
    tokens: int = 0
    handoffs: frozenset = frozenset()
    earlier: frozenset = frozenset()
    is_first_use: bool = False
    began: float = 0


class Agent:
    def __init__(self, conversation, seed, styles):
        self.conversation, self.random = conversation, random.Random(seed)
        self.name = f"agent-{next(_serial)}"
        self.style, self.key = self.random.choice(styles), self.random.choice(KEYS)
        self.fields = {
            "model": self.random.choice([*WINDOWS, "large"]),
            "instructions": "Be brief.",
            "tools": [TOOL],
            "store": self.style == "chained" or self.random.random() < 0.5,
        }
        self.steps_left = self.random.randint(15, 55)
        # Lists are replaced and never changed, so that forks and attempts can share them.
        self.history = [self._leading_context(), user(self._text(30))]
        self.answered, self.previous_id = 0, None  # how much of the history that response covers
        self.turns = []
        self.trail = None
        # What it has taken out of its results, which a checkpoint may still hold.
        self.pruned = frozenset()
        self.habit = self.random.choice(HABITS) if self.style == "resending" else ""

    def request(self):
        body = {**self.fields, "input": self.history}
        if self.previous_id and self.style != "resending":
            body |= {"previous_response_id": self.previous_id, "input": self.history[self.answered :]}
        if self.style == "websocket":
            return {"type": "response.create", **body}
        return body | {"stream": self.random.random() < 0.3}

    def take(self, response):
        self.turns = [*self.turns[-11:], (self.history, self.answered, self.previous_id)]
        output = response["output"]
        self.answered, self.previous_id = len(self.history) + len(output), response["id"]
        new = [self._result(item) for item in output if item["type"] == "function_call"]
        if self.random.random() < 0.05:
            new.append(user(f"{ENVIRONMENT}{self._text(10)}</environment_context>"))
        if (len(output) == 1 and output[0]["type"] == "message") or self.random.random() < 0.05:
            new.append(user(self._text(self.random.choice([10, 40, 300]))))
        self._change_what_was_sent()
        if self.habit == "reminds" and new and "output" in new[-1]:
            new[-1]["output"] += _REMINDER
        self.history = [*self.history, *output, *new]
        self.steps_left -= 1

    def _change_what_was_sent(self):
        *older, last = self.history
        if last.get("output", "").endswith(_REMINDER):
            self.history, self.trail = (
                [*older, last | {"output": last["output"].removesuffix(_REMINDER)}],
                None,
            )
        if self.habit == "prunes" and self.random.random() < 0.2:
            old = self.history[:-10]
            self.pruned |= marks_in([item for item in old if "output" in item])[0]
            blanked = [item | {"output": "[Cleared]"} if "output" in item else item for item in old]
            self.history, self.trail = [*blanked, *self.history[len(old) :]], None

    def resend(self):
        self.previous_id = None

    def start_over(self):
        self.previous_id, self.trail = None, None

    def roll_back(self):
        if self.turns:
            at = self.random.randrange(len(self.turns))
            undone = self.history
            (self.history, self.answered, self.previous_id), self.turns = self.turns[at], self.turns[:at]
            for old, new in zip(undone, self.history, strict=False):  # That may undo an edit.
                self._replaced(old, new)
            self.trail = None
            if self.style == "websocket":  # Its provider keeps only the newest response.
                self.resend()

    def edit(self):
        places = [i for i, item in enumerate(self.history) if item["type"] == "function_call_output"]
        at = self.random.choice([1, *places])
        item = self._result(self.history[at]) if at > 1 else user(self._text(30))
        self._replaced(self.history[at], item)
        self.history = [*self.history[:at], item, *self.history[at + 1 :]]
        self.trail = None
        self.resend()

    def _replaced(self, old, new):
        """Less output for the same call is pruning too."""
        if (
            "output" in new
            and old != new
            and len(new["output"]) < len(old["output"]) + 4000 * bool(self.habit)
        ):
            self.pruned |= marks_in(old)[0]

    def switch_model(self):
        model = self.random.choice(list(WINDOWS))
        if WITHOUT_RECALL in (model, self.fields["model"]):  # The tool comes or goes.
            self.trail = None
        self.fields = self.fields | {"model": model}

    def change_context(self):
        self.fields = self.fields | {"instructions": f"Be brief, version {next(_serial)}."}
        if self.style != "chained":
            self.history = [self._leading_context(), *self.history[1:]]
            self.resend()

    def fork(self):
        child = copy.copy(self)
        child.name, child.random = f"agent-{next(_serial)}", random.Random(self.random.random())
        child.steps_left = self.random.randint(3, 15)
        if self.style == "websocket":
            child.resend()
        if self.random.random() < 0.4:  # Another tenant, with the very same history.
            child.key, child.trail, child.turns = KEYS[self.key == KEYS[0]], None, []
            child.resend()
        return child

    def _leading_context(self):
        return {"type": "message", "role": "developer", "content": f"House rules, edition {next(_serial)}."}

    def _result(self, call):
        tokens = self.random.choices([20, 250, 700, 7000], [20, 60, 19, 1])[0]
        text = self._text(tokens) + FORGERY * (self.random.random() < 0.1)
        return {"type": "function_call_output", "call_id": call["call_id"], "output": text}

    def _text(self, tokens):
        return f"{CONTENT}{next(_serial)}x{self.random.choice(_AWKWARD)}{words(tokens)}"
