"""A replay's report as one HTML file, with the admin page's chart for each conversation and limit."""

from proxy.pages import render
from proxy.pages.chart import render_chart
from proxy.replay.report import HEADINGS, Report, description_of, notes_on, row_of, strategy_of


def page_of(report: Report) -> str:
    files = [
        {
            "name": outcome.file,
            "description": description_of(outcome),
            "rows": [row_of(run.figures) for run in outcome.runs],
            "notes": notes_on(outcome),
            "charts": [
                {
                    "limit": f"{run.figures.limit:,}",
                    "strategy": strategy_of(run.figures),
                    "conversation": number if len(run.courses) > 1 else 0,
                    "drawing": render_chart(course.points, course.compaction_times),
                }
                for run in outcome.runs
                for number, course in enumerate(run.courses, 1)
                if len(course.points) > 1
            ],
        }
        for outcome in report.outcomes
    ]
    totals = [row_of(figures) for figures in report.totals]
    return render(
        "replay.html",
        headings=HEADINGS,
        totals=totals,
        files=files,
        caveats=report.caveats,
        warnings=report.warnings,
    )
