"""The page: what the API says, for a person."""

import asyncio
import time

from yarl import URL

from proxy.accounting.books import ACTIVE_SECONDS
from proxy.admin.conversations import Conversations, Query, read_query
from proxy.config import Settings
from proxy.pages import render
from proxy.pages.chart import render_chart
from proxy.responses.errors import Refusal
from proxy.responses.items import text_of, type_of
from proxy.responses.wire import Json, as_list, as_object, as_text
from proxy.store.accounts import Point


async def overview(conversations: Conversations, settings: Settings, address: URL) -> str:
    query = read_query(address.query)
    listing = await conversations.page(query)
    next_offset = listing["next_offset"]
    # Off the event loop, so that an open page adds nothing to requests' latency.
    return await asyncio.to_thread(
        render,
        "overview.html",
        totals=await conversations.totals(),
        conversations=listing["conversations"],
        query=query,
        is_whole_list=query == Query(sort=query.sort, order=query.order, limit=query.limit),
        first_page=address.without_query_params("offset") if query.offset else None,
        next_page=address.update_query(offset=next_offset) if next_offset else None,
        base_url=_base_url(settings),
        now=time.time(),
        live_seconds=ACTIVE_SECONDS,
    )


async def conversation(conversations: Conversations, id_or_label: str) -> str:
    return await asyncio.to_thread(_conversation, await conversations.detail(id_or_label))


def problem(refusal: Refusal) -> str:
    return render("problem.html", message=refusal.error["message"])


def _conversation(detail: Json) -> str:
    installed = [each["installed_at"] for each in detail["checkpoints"] if each["installed_at"]]
    chart = render_chart([Point(*point.values()) for point in detail["points"]], installed)
    newest: list[Json] = next(
        (each["replacement"] for each in reversed(detail["checkpoints"]) if "replacement" in each), []
    )
    return render(
        "conversation.html", conversation=detail, chart=chart, replacement=[*map(_readable, newest)]
    )


def _readable(item: Json) -> tuple[str, str]:
    title = " ".join(filter(None, (as_text(item.get("role")) or type_of(item), as_text(item.get("name")))))
    tools = ", ".join(as_text(as_object(tool).get("name")) for tool in as_list(item.get("tools")))
    return title, text_of(item) or as_text(item.get("arguments") or item.get("input")) or tools


def _base_url(settings: Settings) -> str:
    host = "HOST" if settings.host in ("", "0.0.0.0", "::") else settings.host
    return f"http://{f'[{host}]' if ':' in host else host}:{settings.port or 'PORT'}/v1"
