"""`compaction-proxy replay`: read the files, show progress, and print or write the report."""

import json
import re
from collections.abc import Callable
from pathlib import Path

import click
from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Column, Table

from proxy.compaction.policy import Policy
from proxy.compaction.strategies.table import AUTO
from proxy.config import Config
from proxy.replay import report as reports
from proxy.replay.files import ENDINGS, files_in, read_transcript
from proxy.replay.outcome import Figures, FileOutcome, Trial
from proxy.replay.report import Report
from proxy.replay.simulation import replay_file
from proxy.replay.transcript import Unusable

_LEAST_LIMIT = 1000
_MOST_LIMITS = 20
_USUAL_LIMITS = [80_000, 120_000, 200_000]
_TABLE_WIDTH = 200  # Wider than any table: a narrow terminal may wrap a line, but must not cut a number.


def parse_limits(text: str) -> list[int]:
    words = re.split(r"[,\s]+", text.strip(", "))
    matches = [re.fullmatch(r"([1-9][0-9]{0,8})([kK]?)", word.replace("_", "")) for word in words]
    limits = [int(match[1]) * (1000 if match[2] else 1) if match else 0 for match in matches]
    if min(limits) < _LEAST_LIMIT or len(limits) > _MOST_LIMITS:
        raise click.BadParameter(
            f"{text!r}. Give up to {_MOST_LIMITS} token counts of at least {_LEAST_LIMIT}, with commas only "
            "between them: 80000,120000 or 80k,120k.",
            param_hint="--limit",
        )
    return sorted(set(limits))


def check_destination(html: Path, places: tuple[Path, ...]) -> None:
    """Before the work. In `--html a.jsonl b.jsonl` the name was forgotten, and a transcript is at stake."""
    if html.name.lower().endswith(ENDINGS) or html.resolve() in (place.resolve() for place in places):
        raise click.BadParameter(
            "names a transcript. Name the page to write, as in --html replay.html.", param_hint="--html"
        )
    if not html.parent.is_dir():
        raise click.BadParameter(f"there is no folder {str(html.parent)!r}.", param_hint="--html")


def _trials(policy: Policy, limits: list[int]) -> list[Trial]:
    """With no limit named, what matters most: whether to trim, or else where to put the limit."""
    if not limits and policy.strategy == AUTO and policy.trim and policy.recall:
        return [Trial(policy.limit, trim=True), Trial(policy.limit, trim=False)]
    return [Trial(limit, policy.trim) for limit in limits or _USUAL_LIMITS]


class Replay:
    def __init__(
        self, config: Config, limits: list[int], model: str | None, cache_minutes: int | None
    ) -> None:
        self._config, self._model, self._cache_minutes = config, model, cache_minutes
        self._trials = _trials(config.policy, limits)
        self._errors = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._warnings: list[str] = []
        self.has_failed = False  # A file that the user named could not be replayed.

    async def run(self, places: tuple[Path, ...]) -> Report:
        files = self._files(places)
        outcomes = []
        with Progress(console=self._errors, transient=True, disable=not self._errors.is_terminal) as progress:
            bar = progress.add_task("Replaying", total=len(files))
            for done, file in enumerate(files, 1):
                try:
                    outcomes.append(await self._replay(file, lambda share: progress.advance(bar, share)))
                except Unusable as reason:
                    self._warn(f"{file} {reason}.")
                    self.has_failed |= file in places
                progress.update(bar, completed=done)
        if not outcomes:
            raise click.ClickException("Nothing could be replayed.")
        return Report(outcomes, self._config.policy.strategy, self._cache_minutes, self._warnings)

    def _files(self, places: tuple[Path, ...]) -> list[Path]:
        files: dict[Path, Path] = {}
        for place in places:
            found = files_in(place) if place.is_dir() else [place]
            if not found:
                self._warn(f"{place} holds no file that ends in {', '.join(ENDINGS)}.")
                self.has_failed = True
            files |= {file.resolve(): file for file in found}
        return list(files.values())

    async def _replay(self, file: Path, advance: Callable[[float], None]) -> FileOutcome:
        transcript = read_transcript(file, lambda text: self._warn(f"{file}: {text}."))
        for call in transcript.calls:
            call.model = self._model or call.model
        share = 1 / (len(transcript.calls) * len(self._trials))
        name = click.format_filename(file)
        return await replay_file(
            name, transcript, self._config, self._trials, self._cache_minutes, lambda: advance(share)
        )

    def _warn(self, text: str) -> None:
        self._warnings.append(_printable(text))
        self._errors.print(f"Warning: {self._warnings[-1]}")


def print_json(report: Report) -> None:
    click.echo(json.dumps(report.as_json(), indent=2))


def print_text(report: Report) -> None:
    for outcome in report.outcomes:
        click.secho(_printable(outcome.file), bold=True)
        click.echo(_printable(reports.description_of(outcome)))
        _print_table([run.figures for run in outcome.runs])
        for note in reports.notes_on(outcome):
            click.echo(_printable(note))
        click.echo()
    if len(report.outcomes) > 1:
        click.secho(f"All {len(report.outcomes):,} files", bold=True)
        _print_table(report.totals)
        click.echo()
    for caveat in report.caveats:
        click.echo(click.wrap_text(caveat, 100, initial_indent="- ", subsequent_indent="  "))


def write_html(report: Report, path: Path) -> None:
    from proxy.replay.page import page_of

    try:
        path.write_text(page_of(report), "utf-8")
    except OSError as error:
        raise click.ClickException(f"{_printable(str(path))} cannot be written: {error.strerror}.") from None


def _print_table(rows: list[Figures]) -> None:
    columns = (Column(heading, justify="right") for heading in reports.HEADINGS)
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for figures in rows:
        table.add_row(*reports.row_of(figures))
    Console(width=_TABLE_WIDTH, highlight=False).print(table)


def _printable(text: str) -> str:
    """A file's name or a model's must not reach the terminal as control codes."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
