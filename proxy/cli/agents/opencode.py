"""opencode reads OPENAI_BASE_URL only for a provider with no address of its own, so it gets a plugin too."""

import json
from collections.abc import Mapping
from pathlib import Path

from proxy.cli.agents.launch import Launch, Routes, options_of

_PLUGIN = Path(__file__).with_name("opencode.js")
_SETTINGS = "OPENCODE_CONFIG_CONTENT"  # laid over the user's files, whose plugins are kept


def launch(arguments: list[str], environment: Mapping[str, str], routes: Routes) -> Launch:
    options, variables = options_of(arguments), {"OPENAI_BASE_URL": routes.url}
    if options[:1] == ["attach"] or any(word.partition("=")[0] == "--attach" for word in options):
        warning = "opencode will bypass the proxy, because the server that it attaches to calls the model."
        return Launch(arguments, warning=warning)
    if "--pure" in options or environment.get("OPENCODE_PURE", "").lower() in ("1", "true"):
        why = "it loads no plugin in pure mode"
    elif settings := _with_plugin(environment.get(_SETTINGS) or "{}"):
        return Launch(arguments, variables | routes.variables | {_SETTINGS: settings})
    else:
        why = f"{_SETTINGS} is not a plain JSON object that a plugin can be added to"
    return Launch(
        arguments, variables, f"opencode will bypass the proxy wherever it has a baseURL, because {why}."
    )


def usual_upstream(arguments: list[str], environment: Mapping[str, str]) -> str:
    return environment.get("OPENAI_BASE_URL", "")


def _with_plugin(text: str) -> str:
    try:
        settings = json.loads(text)
        return json.dumps(settings | {"plugin": [*settings.get("plugin", []), _PLUGIN.as_uri()]})
    except (ValueError, TypeError, AttributeError):
        return ""
