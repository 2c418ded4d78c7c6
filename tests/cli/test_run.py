"""`compaction-proxy run`, as a user runs it."""

import asyncio
import json
import signal
import sys
from asyncio.subprocess import PIPE
from pathlib import Path

import pytest

from proxy.cli.commands import CHATGPT_URL, usual_upstream
from tests.standin import Provider
from tests.support.process import COMMAND, clean_environment

AGENT = """
import asyncio, os, sys
from tests.support.agent import Agent
asyncio.run(Agent(os.environ["OPENAI_BASE_URL"]).run(18))
print("COMPACTION_PROXY_SECRET" in os.environ)
sys.exit(3)
"""


def heed_signals():
    """Whatever runs the tests may ignore some, and a child would inherit that."""
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


async def start(tmp_path, *command, upstream="http://127.0.0.1:9"):
    flags = ["--upstream", upstream, "--context-window", "8000", "--store", str(tmp_path / "store.db")]
    env = clean_environment(COMPACTION_PROXY_SECRET="5e" * 32, PYTHONPATH=str(Path(__file__).parents[2]))
    return await asyncio.create_subprocess_exec(
        COMMAND,
        "run",
        *flags,
        "--",
        *command,
        stdout=PIPE,
        stderr=PIPE,
        env=env,
        start_new_session=True,
        preexec_fn=heed_signals,
    )


async def test_the_exit_code_and_an_account_of_two_lines(tmp_path):
    async with Provider() as provider:
        process = await start(tmp_path, sys.executable, "-c", AGENT, upstream=provider.url)
        stdout, stderr = await process.communicate()
    tokens, compactions = stderr.decode().splitlines()
    assert (process.returncode, stdout) == (3, b"False\n")
    assert f"18 requests, {sum(call.input_tokens for call in provider.client_calls):,} input tokens" in tokens
    assert "1 compaction," in compactions


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
async def test_signals_are_passed_on(tmp_path, number):
    process = await start(tmp_path, "sh", "-c", "echo ready; exec sleep 60")
    await process.stdout.readline()
    process.send_signal(number)
    assert await process.wait() == 128 + number


async def test_a_command_that_does_not_exist(tmp_path):
    process = await start(tmp_path, "no-such-command")
    _, stderr = await process.communicate()
    assert (process.returncode, stderr) == (
        127,
        b"Cannot run 'no-such-command': No such file or directory.\n",
    )


async def test_codex_gets_its_override_and_its_own_arguments_unchanged(tmp_path):
    codex = tmp_path / "codex"
    codex.write_text(f"#!{sys.executable}\nimport json, sys\nprint(json.dumps(sys.argv[1:]))")
    codex.chmod(0o700)
    stdout, _ = await (await start(tmp_path, str(codex), "exec", "$(a b)")).communicate()
    flag, override, *rest = json.loads(stdout)
    assert (flag, rest) == ("-c", ["exec", "$(a b)"])
    assert override.startswith('openai_base_url="http://127.0.0.1:')


async def test_the_commands_own_base_url_becomes_the_upstream(tmp_path):
    async with Provider() as provider:
        env = clean_environment(OPENAI_BASE_URL=provider.url, PYTHONPATH=str(Path(__file__).parents[2]))
        # Were it ignored, the call would end at this closed port and not at the default upstream.
        env |= {"HTTPS_PROXY": "http://127.0.0.1:9"}
        flags = ["--context-window", "8000", "--store", str(tmp_path / "store.db")]
        process = await asyncio.create_subprocess_exec(
            COMMAND, "run", *flags, sys.executable, "-c", AGENT, env=env
        )
        assert (await process.wait(), len(provider.client_calls)) == (3, 18)


@pytest.mark.parametrize(
    ("files", "upstream"),
    [
        ({}, ""),
        ({"auth.json": '{"OPENAI_API_KEY": "k"}'}, ""),
        ({"auth.json": '{"OPENAI_API_KEY": null, "tokens": {"a": 1}}'}, CHATGPT_URL),
        ({"config.toml": 'openai_base_url = "http://127.0.0.1:1/v1"'}, "http://127.0.0.1:1/v1"),
    ],
)
def test_where_codex_would_have_gone(tmp_path, files, upstream):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert usual_upstream(["npx", "@openai/codex@latest"], {"CODEX_HOME": str(tmp_path)}) == upstream


async def test_under_nohup_a_hang_up_ends_nothing(tmp_path):
    flags = ["--upstream", "http://127.0.0.1:9", "--store", str(tmp_path / "store.db")]
    command = ["nohup", COMMAND, "run", *flags, "sh", "-c", "kill -HUP $$ $PPID; exit 7"]
    process = await asyncio.create_subprocess_exec(
        *command, stdout=PIPE, stderr=PIPE, env=clean_environment()
    )
    assert await process.wait() == 7
