"""`compaction-proxy run`: a proxy for the life of one command."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys

from proxy.cli.commands import pointed_at
from proxy.cli.runtime import running
from proxy.config import PREFIX, Config

_PASSED_ON = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT, signal.SIGQUIT)
_FROM_THE_KEYBOARD = (signal.SIGINT, signal.SIGQUIT)


async def run_command(config: Config, command: list[str]) -> int:
    """Returns the exit code that a shell would give."""
    async with running(config) as proxy:
        # Listening before the command exists, so that no signal falls between the two.
        signals: asyncio.Queue[int] = asyncio.Queue()
        for number in _PASSED_ON:
            if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
                asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
        try:
            # The loop's own way to start a process resets every signal, even one that is to be ignored.
            process = subprocess.Popen(
                pointed_at(command, proxy.url), env=_environment(proxy.url), close_fds=False
            )
        except OSError as error:
            print(f"Cannot run {command[0]!r}: {error.strerror}.", file=sys.stderr)
            return 127 if isinstance(error, FileNotFoundError) else 126
        passing = asyncio.create_task(_pass_on(signals, process))
        status = await asyncio.to_thread(process.wait)
        passing.cancel()
    print(_account(proxy.service.books.totals), file=sys.stderr)
    return status if status >= 0 else 128 - status


def _environment(url: str) -> dict[str, str]:
    """Without our secrets, and with no outbound proxy between the command and us."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(PREFIX)}
    exempt = environment.get("no_proxy") or environment.get("NO_PROXY", "")
    exempt = exempt if exempt == "*" else f"{exempt},127.0.0.1".lstrip(",")
    return environment | {"OPENAI_BASE_URL": url, "NO_PROXY": exempt, "no_proxy": exempt}


async def _pass_on(signals: asyncio.Queue[int], process: subprocess.Popen[bytes]) -> None:
    while number := await signals.get():
        # A terminal has already signalled its whole foreground group, and twice may mean "quit now".
        if number not in _FROM_THE_KEYBOARD or not _is_in_foreground():
            with contextlib.suppress(ProcessLookupError):
                process.send_signal(number)


def _is_in_foreground() -> bool:
    try:
        with open("/dev/tty") as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


def _account(totals: dict[str, float]) -> str:
    n = {name: round(amount) for name, amount in totals.items()}
    overhead = n["compaction_input"] + n["compaction_output"]
    estimated = f" ({n['estimated_requests']:,} with estimated usage)" if n["estimated_requests"] else ""
    return (
        f"compaction-proxy: {_so_many(n['requests'], 'request')}{estimated}, {n['input']:,} input tokens "
        f"({n['cached']:,} cached), {n['output']:,} output tokens\n"
        f"compaction-proxy: {_so_many(n['compactions'], 'compaction')}, which used "
        f"{overhead:,} tokens; {n['tokens_saved']:,} history tokens not sent"
    )


def _so_many(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
