"""What `run` knows about a command: how to point one at us, and where it would have gone."""

import tomllib
from collections.abc import Mapping
from pathlib import Path

from proxy.responses import wire

CHATGPT_URL = "https://chatgpt.com/backend-api/codex"
_LAUNCHERS = ("npx", "bunx", "pnpx")


def pointed_at(command: list[str], url: str) -> list[str]:
    """Codex does not read OPENAI_BASE_URL."""
    if (at := _place_of_codex(command)) is None:
        return command
    # Beside the user's own `-c` options, on whichever side of the subcommand they are.
    options = command[: command.index("--")] if "--" in command else command
    own = [i for i, word in enumerate(options) if i > at and word.startswith(("-c", "--config"))]
    place = own[-1] if own else at + 1
    return [*command[:place], "-c", f'openai_base_url="{url}"', *command[place:]]


def usual_upstream(command: list[str], environment: Mapping[str, str]) -> str:
    """Empty if it is OpenAI's API. A key that is meant for another provider must not go there."""
    if _place_of_codex(command) is None:
        return environment.get("OPENAI_BASE_URL", "")
    home = Path(environment.get("CODEX_HOME") or Path.home() / ".codex")
    try:
        if configured := wire.as_text(tomllib.loads(_text_of(home / "config.toml")).get("openai_base_url")):
            return configured
    except ValueError:
        pass  # Codex will say what is wrong with its file.
    login = wire.load_object(_text_of(home / "auth.json").encode())
    has_key = login.get("OPENAI_API_KEY") or environment.get("CODEX_API_KEY")
    return CHATGPT_URL if login.get("tokens") and not has_key else ""


def _place_of_codex(command: list[str]) -> int | None:
    words = command[: 3 if Path(command[0]).name in _LAUNCHERS else 1]
    names = (Path(word).name.partition("@")[0] for word in words)
    return next((at for at, name in enumerate(names) if name in ("codex", "codex.js")), None)


def _text_of(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig", errors="replace")
    except OSError:
        return ""
