"""The admin port's routes."""

import re
from collections.abc import Callable

from aiohttp import web
from aiohttp.typedefs import Handler

from proxy import faults
from proxy.accounting.metrics import CONTENT_TYPE, Metrics
from proxy.admin import page
from proxy.admin.access import check_access
from proxy.admin.conversations import Conversations, read_query
from proxy.admin.rebuilding import ask_for_rebuild
from proxy.config import Settings
from proxy.pages import content_security_policy
from proxy.responses import wire
from proxy.responses.errors import Refusal
from proxy.responses.wire import Json
from proxy.store.store import Store
from proxy.store.vault import Unavailable

_OPEN_PATHS = ("/metrics", "/healthz", "/readyz")
_NOT_HERE = "The admin port has nothing at this path. Clients of the API use the proxy's other port."
_PRIVATE = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}


def admin_app(
    settings: Settings, store: Store, metrics: Metrics, is_ready: Callable[[], bool]
) -> web.Application:
    conversations = Conversations(store, settings.show_summaries)
    routes = web.RouteTableDef()

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            if request.path not in _OPEN_PATHS:
                check_access(settings, request)
            return await handler(request)
        except Refusal as refusal:
            return _refusal(request, refusal)
        except Unavailable:
            return _refusal(request, Refusal(503, "store_unavailable", "The store is not answering."))
        except web.HTTPNotFound:
            return _refusal(request, Refusal(404, "not_found", _NOT_HERE))
        except web.HTTPException:
            raise
        except Exception as error:
            faults.survived("request", error)
            return _refusal(request, Refusal(500, "proxy_error", "The proxy failed. Its log says where."))

    @routes.get("/healthz")
    async def health(request: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    @routes.get("/readyz")
    async def readiness(request: web.Request) -> web.Response:
        return web.Response(text="ready\n") if is_ready() else web.Response(status=503, text="stopping\n")

    @routes.get("/metrics")
    async def scrape(request: web.Request) -> web.Response:
        return web.Response(body=await metrics.exposition(), headers={"Content-Type": CONTENT_TYPE})

    @routes.get("/")
    async def overview(request: web.Request) -> web.Response:
        return _html(await page.overview(conversations, settings, request.rel_url))

    @routes.get("/conversations/{id:.+}")
    async def conversation(request: web.Request) -> web.Response:
        return _html(await page.conversation(conversations, request.match_info["id"]))

    @routes.get("/api/totals")
    async def totals(request: web.Request) -> web.Response:
        return _json(await conversations.totals())

    @routes.get("/api/conversations")
    async def listing(request: web.Request) -> web.Response:
        return _json(await conversations.page(read_query(request.query)))

    @routes.get("/api/conversations/{id:.+}")
    async def show(request: web.Request) -> web.Response:
        return _json(await conversations.detail(request.match_info["id"]))

    @routes.post("/api/conversations/{id:.+}/rebuild")
    async def rebuild(request: web.Request) -> web.Response:
        account = await conversations.find(request.match_info["id"])
        await ask_for_rebuild(store, account.id)
        return _json({"id": account.id, "rebuild": "at the next request"})

    @routes.post("/conversations/{id:.+}/rebuild")
    async def rebuild_from_the_page(request: web.Request) -> web.Response:
        account = await conversations.find(request.match_info["id"])
        await ask_for_rebuild(store, account.id)
        return web.Response(status=303, headers={"Location": f"/conversations/{account.id}#rebuilding"})

    @routes.delete("/api/conversations/{id:.+}")
    async def erase(request: web.Request) -> web.Response:
        account = await conversations.find(request.match_info["id"])
        if account.id != request.match_info["id"]:
            raise Refusal(400, "id_required", f"Tenants may share a label, so erase by id: {account.id}")
        await store.erase_conversation(account.id)
        return _json({"id": account.id, "erased": True})

    @routes.delete("/api/tenants/{id}")
    async def erase_tenant(request: web.Request) -> web.Response:
        if not re.fullmatch(r"[0-9a-f]{20}", tenant := request.match_info["id"]):
            raise Refusal(400, "invalid_tenant", "A tenant's id is the 20 hex digits that the API shows.")
        await store.erase_tenant(tenant)
        return _json({"tenant": tenant, "erased": True})

    app = web.Application(middlewares=[guard])
    app.add_routes(routes)
    return app


def _json(document: Json) -> web.Response:
    return web.Response(body=wire.dumps(document), content_type="application/json", headers=_PRIVATE)


def _html(text: str) -> web.Response:
    headers = _PRIVATE | {"Content-Security-Policy": content_security_policy()}
    return web.Response(text=text, content_type="text/html", headers=headers)


def _refusal(request: web.Request, refusal: Refusal) -> web.Response:
    is_page = request.path == "/" or request.path.startswith("/conversations/")
    response = _html(page.problem(refusal)) if is_page else _json({"error": refusal.error})
    response.set_status(refusal.status)
    if refusal.status == 401:
        response.headers["WWW-Authenticate"] = 'Basic realm="compaction-proxy", charset="UTF-8"'
    return response
