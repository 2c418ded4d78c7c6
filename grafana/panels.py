"""The parts that both dashboards are made of: queries, panels, variables and layout."""

SOURCE = {"type": "prometheus", "uid": "${datasource}"}
WHO = 'job=~"$job", model=~"$model", team=~"$team"'
_GRID_WIDTH = 24


def of_traffic(name, *filters):
    return f"compaction_proxy_{name}{{{', '.join([WHO, *filters])}}}"


def of_process(name):
    prefix = "" if name.startswith("process_") else "compaction_proxy_"
    return f'{prefix}{name}{{job=~"$job"}}'


def _sum(by):
    return f"sum by ({by}) " if by else "sum"


def rate(series, by=""):
    return f"{_sum(by)}(rate({series}[$__rate_interval]))"


def total(series, by=""):
    return f"{_sum(by)}(increase({series}[$__range]))"


def events(series, by="", over="$__interval"):
    """For rare events. increase() misses the rise that creates a series, so a new one counts whole."""
    grown = f"increase({series}[{over}])"
    new = f"(last_over_time({series}[{over}]) unless last_over_time({series}[1h] offset {over}))"
    return f"{_sum(by)}({grown} > {new} or {new} or {grown})"


def ratio(part, whole):
    return f"({part}) / ({whole} > 0)"


def quantiles(buckets, *shares):
    """Buckets are summed over replicas first: quantiles cannot be averaged."""
    return {f"p{share * 100:g}": f"histogram_quantile({share}, {rate(buckets, 'le')})" for share in shares}


def _panel(kind, title, description, unit, queries, width, height):
    targets = [
        {"datasource": SOURCE, "refId": chr(ord("A") + index), "expr": query, "legendFormat": legend}
        for index, (legend, query) in enumerate(queries.items())
    ]
    return {
        "type": kind,
        "title": title,
        "description": description,
        "datasource": SOURCE,
        "gridPos": {"w": width, "h": height},
        "fieldConfig": {"defaults": {"unit": unit}, "overrides": []},
        "targets": targets,
    }


def stat(title, description, unit, queries, *, width=4, below="text", threshold=0, above="text"):
    """Coloured `below` under the threshold, and `above` from it on."""
    panel = _panel("stat", title, description, unit, queries, width, 4)
    for target in panel["targets"]:
        target |= {"instant": True, "range": False}
    steps = [{"color": below, "value": None}, {"color": above, "value": threshold}]
    panel["fieldConfig"]["defaults"]["thresholds"] = {"mode": "absolute", "steps": steps}
    if unit == "locale":
        panel["fieldConfig"]["defaults"]["decimals"] = 0
    return panel | {"options": {"graphMode": "none", "reduceOptions": {"calcs": ["lastNotNull"]}}}


def lines(title, description, unit, queries, *, width=8):
    panel = _panel("timeseries", title, description, unit, queries, width, 8)
    panel["fieldConfig"]["defaults"]["custom"] = {"drawStyle": "line", "fillOpacity": 10}
    return panel | {"options": {"legend": {"showLegend": True}, "tooltip": {"mode": "multi"}}}


def bars(title, description, unit, queries, *, width=8, stacking="normal"):
    panel = lines(title, description, unit, queries, width=width)
    style = {"drawStyle": "bars", "fillOpacity": 80, "stacking": {"mode": stacking}}
    panel["fieldConfig"]["defaults"]["custom"] = style
    return panel | {"interval": "2m", "maxDataPoints": 100}


def heat_map(title, description, unit, buckets, *, width=8):
    panel = _panel("heatmap", title, description, unit, {"{{le}}": rate(buckets, "le")}, width, 8)
    panel["targets"][0]["format"] = "heatmap"
    options = {"calculate": False, "yAxis": {"unit": unit}, "cellValues": {"unit": "reqps"}}
    return panel | {"options": options | {"color": {"mode": "scheme", "scheme": "Blues", "steps": 64}}}


def _variable(name, series, all_value=None):
    variable = {
        "type": "query",
        "name": name,
        "label": name.capitalize(),
        "datasource": SOURCE,
        "query": f"label_values({series}, {name})",
        "refresh": 2,
        "sort": 1,
        "multi": True,
        "includeAll": True,
        "current": {"selected": True, "text": ["All"], "value": ["$__all"]},
    }
    return variable | ({"allValue": all_value} if all_value else {})


def _laid_out(rows):
    y = 0
    for title, panels in rows.items():
        position = {"x": 0, "y": y, "w": _GRID_WIDTH, "h": 1}
        yield {"type": "row", "title": title, "collapsed": False, "panels": [], "gridPos": position}
        x, y, height = 0, y + 1, 0
        for panel in panels:
            size = panel["gridPos"]
            if x + size["w"] > _GRID_WIDTH:
                x, y = 0, y + height
            yield panel | {"gridPos": {"x": x, "y": y} | size}
            x, height = x + size["w"], size["h"]
        y += height


def dashboard(name, description, rows):
    requests = 'compaction_proxy_requests_total{job=~"$job"}'
    variables = [
        {"type": "datasource", "name": "datasource", "label": "Data source", "query": "prometheus"},
        # With no value for All, or it would take in other programs' process metrics.
        _variable("job", "compaction_proxy_store_up"),
        _variable("model", requests, ".*"),
        _variable("team", requests, ".*"),
    ]
    return {
        "uid": f"compaction-proxy-{name}",
        "title": f"compaction-proxy: {name.capitalize()}",
        "description": description,
        "tags": ["compaction-proxy"],
        "schemaVersion": 39,
        "editable": True,
        "graphTooltip": 1,
        "refresh": "1m",
        "time": {"from": "now-6h", "to": "now"},
        "templating": {"list": variables},
        "panels": [{"id": number} | panel for number, panel in enumerate(_laid_out(rows), 1)],
    }
