"""What `run` knows about a command: how to point one at us, and where it would have gone."""

from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

from proxy.cli.agents import codex, opencode, other, pi
from proxy.cli.agents.launch import Launch, Routes

_LAUNCHERS = ("npx", "bunx", "pnpx")


class Agent(Protocol):
    def launch(self, arguments: list[str], environment: Mapping[str, str], routes: Routes) -> Launch: ...

    def usual_upstream(self, arguments: list[str], environment: Mapping[str, str]) -> str: ...


# By the name of the program or of its package.
_AGENTS: dict[str, Agent] = {
    "codex": codex,
    "codex.js": codex,
    "opencode": opencode,
    "opencode-ai": opencode,
    "pi": pi,
    "pi-coding-agent": pi,
}


def pointed_at(
    command: list[str], environment: Mapping[str, str], routes: Routes
) -> tuple[list[str], Launch]:
    """The words that name the program, and how to start it."""
    agent, end = _recognize(command)
    return command[:end], agent.launch(command[end:], environment, routes)


def usual_upstream(command: list[str], environment: Mapping[str, str]) -> str:
    """Empty if it is OpenAI's API. A key that is meant for another provider must not go there."""
    agent, end = _recognize(command)
    return agent.usual_upstream(command[end:], environment)


def _recognize(command: list[str]) -> tuple[Agent, int]:
    for end, word in enumerate(command[: 3 if Path(command[0]).name in _LAUNCHERS else 1], 1):
        if agent := _AGENTS.get(Path(word).name.partition("@")[0]):
            return agent, end
    return other, 1
