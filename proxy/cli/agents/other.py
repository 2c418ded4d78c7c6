"""Any other command is given the variable that the OpenAI libraries read."""

from collections.abc import Mapping

from proxy.cli.agents.launch import Launch, Routes


def launch(arguments: list[str], environment: Mapping[str, str], routes: Routes) -> Launch:
    return Launch(arguments, {"OPENAI_BASE_URL": routes.url})


def usual_upstream(arguments: list[str], environment: Mapping[str, str]) -> str:
    return environment.get("OPENAI_BASE_URL", "")
