"""pi reads no OPENAI_BASE_URL. It gets an extension on its command line."""

from collections.abc import Mapping
from pathlib import Path

from proxy.cli.agents.launch import Launch, Routes

_EXTENSION = Path(__file__).with_name("pi.js")
# These call no model, and after an option pi would take their names for a prompt.
_SUBCOMMANDS = ("install", "remove", "uninstall", "update", "list", "config", "auth", "mcp")


def launch(arguments: list[str], environment: Mapping[str, str], routes: Routes) -> Launch:
    words = arguments[2:] if arguments[:1] == ["--agent-dir"] else arguments
    if next((word for word in words if not word.startswith("--agent-dir=")), "") in _SUBCOMMANDS:
        return Launch(arguments)
    return Launch(["--extension", str(_EXTENSION), *arguments], routes.variables)


def usual_upstream(arguments: list[str], environment: Mapping[str, str]) -> str:
    return ""
