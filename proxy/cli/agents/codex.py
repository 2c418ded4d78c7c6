"""Codex reads no OPENAI_BASE_URL. It takes `-c` overrides, and each provider has an address of its own."""

import json
import re
import tomllib
from collections.abc import Iterator, Mapping
from functools import reduce
from pathlib import Path
from typing import Any

from proxy.cli.agents.launch import Launch, Routes, options_of, plain_url
from proxy.config import DEFAULT_URL
from proxy.responses import wire

CHATGPT_URL = "https://chatgpt.com/backend-api/codex"
_BUILT_IN = "openai"
_SYSTEM_FILE = Path("/etc/codex/config.toml")


def launch(arguments: list[str], environment: Mapping[str, str], routes: Routes) -> Launch:
    if "--oss" in options_of(arguments):
        return _unrouted(arguments, "--oss chooses its own server")
    settings = _settings(arguments, environment)
    name, provider = _provider(settings)
    if name == _BUILT_IN:
        return Launch(_overridden(arguments, "openai_base_url", routes.url))
    if not (url := _address(settings, environment)) or "aws" in provider:
        return _unrouted(arguments, f"its provider {name!r} has no base_url that the proxy can stand in for")
    if not re.fullmatch(r"[\w-]+", name):
        return _unrouted(arguments, f"-c cannot name its provider {name!r}")
    try:
        routed = _overridden(arguments, f"model_providers.{name}.base_url", routes.to(url))
    except ValueError as error:
        return _unrouted(arguments, f"the base_url of its provider {name!r} {error}")
    warning = f"Codex's provider {name!r} has a key of its own, so it goes to its base_url, not the upstream."
    return Launch(routed, warning="" if routes.is_default(url) else warning)


def usual_upstream(arguments: list[str], environment: Mapping[str, str]) -> str:
    settings = _settings(arguments, environment)
    url = _address(settings, environment)
    # `launch` leaves a provider of the user's own alone, and says so, if its address is unfit.
    return url if _provider(settings)[0] == _BUILT_IN else plain_url(url)


def _unrouted(arguments: list[str], why: str) -> Launch:
    return Launch(arguments, warning=f"Codex will bypass the proxy, because {why}.")


def _address(settings: dict[str, Any], environment: Mapping[str, str]) -> str:
    """Empty for the built-in provider at OpenAI's API, and for a provider that we know nothing of."""
    name, provider = _provider(settings)
    login = wire.load_object(_text_of(_home(environment) / "auth.json").encode())
    has_key = login.get("OPENAI_API_KEY") or environment.get("CODEX_API_KEY")
    by_login = CHATGPT_URL if login.get("tokens") and not has_key else ""
    if name == _BUILT_IN:
        return wire.as_text(settings.get("openai_base_url")) or by_login
    if provider.get("requires_openai_auth"):
        return wire.as_text(provider.get("base_url")) or by_login or DEFAULT_URL
    return wire.as_text(provider.get("base_url"))


def _provider(settings: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    name = wire.as_text(settings.get("model_provider")) or _BUILT_IN
    return name, wire.as_object(wire.as_object(settings.get("model_providers")).get(name))


def _overridden(arguments: list[str], key: str, url: str) -> list[str]:
    """After the user's own `-c` options, on whichever side of the subcommand they are: the last wins."""
    place = max((end for end, _ in _values(arguments, "-c", "--config")), default=0)
    return [*arguments[:place], "-c", f"{key}={json.dumps(url)}", *arguments[place:]]


def _settings(arguments: list[str], environment: Mapping[str, str]) -> dict[str, Any]:
    """Codex's layers, of which each overrides those before it."""
    home, files = _home(environment), [_SYSTEM_FILE]
    if "--ignore-user-config" not in options_of(arguments):
        files.append(home / "config.toml")
    files += [home / f"{name}.config.toml" for _, name in _values(arguments, "-p", "--profile")]
    layers = [_table(_text_of(file)) for file in files]
    layers += [_override(text) for _, text in _values(arguments, "-c", "--config")]
    return reduce(_merged, layers)


def _values(arguments: list[str], short: str, long: str) -> Iterator[tuple[int, str]]:
    """Each value of an option, with the place of the argument that follows it."""
    options = options_of(arguments)
    for at, word in enumerate(options):
        if word in (short, long):
            if at + 1 < len(options):
                yield at + 2, options[at + 1]
        elif word.startswith(f"{long}="):
            yield at + 1, word.partition("=")[2]
        elif word.startswith(short):
            yield at + 1, word.removeprefix(short).removeprefix("=")


def _override(text: str) -> dict[str, Any]:
    key, _, literal = (part.strip() for part in text.partition("="))
    *outer, name = key.split(".")
    layer = {name: _table(f"value = {literal}").get("value", literal.strip("\"'"))}
    for table in reversed(outer):
        layer = {table: layer}
    return layer


def _merged(lower: dict[str, Any], upper: dict[str, Any]) -> dict[str, Any]:
    return lower | {
        key: _merged(wire.as_object(lower.get(key)), value) if isinstance(value, dict) else value
        for key, value in upper.items()
    }


def _table(text: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except ValueError:
        return {}  # Codex will say what is wrong with its file.


def _home(environment: Mapping[str, str]) -> Path:
    return Path(environment.get("CODEX_HOME") or Path.home() / ".codex")


def _text_of(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig", errors="replace")
    except OSError:
        return ""
