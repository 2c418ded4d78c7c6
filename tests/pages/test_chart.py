import re
from xml.etree import ElementTree

import pytest

from proxy.pages.chart import render_chart
from proxy.pages.formats import dollars, short
from proxy.store.accounts import Point


def heights(chart, name):
    line = ElementTree.fromstring(chart).find(f".//polyline[@class='{name}']")
    return [100 - float(pair.split(",")[1]) for pair in line.get("points").split()]


def test_the_lines_share_a_scale_and_a_compaction_is_marked_at_the_next_request():
    sizes = [(100, 100), (200, 200), (300, 50), (390, 140), (395, 145)]
    chart = render_chart([Point(time, *size, 0, 250, 0) for time, size in enumerate(sizes, 1)], [2.5, 99])
    assert heights(chart, "history") == [25, 50, 75, 97.5, 98.75]
    assert heights(chart, "sent") == [25, 50, 12.5, 35, 36.25]
    assert set(heights(chart, "limit")) == {62.5}
    assert re.findall(r'<circle cx="([\d.]+)%', chart) == ["50.0", "100.0"]


def test_a_long_conversation_is_thinned_without_losing_a_peak():
    points = [Point(time, 900, 900 if time == 12_345 else 100, 0, 900, 0) for time in range(50_000)]
    sent = heights(render_chart(points, []), "sent")
    assert len(sent) < 1100 and max(sent) == 9 * min(sent)


@pytest.mark.parametrize("point", [Point(0, 0, 0, 0, 0, 0), Point(1e18, 10**15, 1, 0, 1, 1)])
def test_one_odd_request_still_draws(point):
    assert all(0 <= height <= 100 for height in heights(render_chart([point], [0]), "history"))
    assert "No request" in render_chart([], [1])


def test_figures_read_well_at_their_edges():
    assert [short(n) for n in (0, 999, 1234, 999_999, 120_000)] == ["0", "999", "1.23k", "1M", "120k"]
    assert [dollars(n) for n in (0, 0.0012, -1234.5)] == ["$0.00", "$0.0012", "\N{MINUS SIGN}$1,234.50"]
