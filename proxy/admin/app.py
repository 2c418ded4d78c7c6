"""The admin port: who may use it, its probes, and how its errors look."""

from collections.abc import Callable

from aiohttp import web
from aiohttp.typedefs import Handler

from proxy import faults
from proxy.accounting.metrics import CONTENT_TYPE
from proxy.admin.access import check_access
from proxy.admin.api import api_routes, as_json, check_parameters
from proxy.admin.conversations import Conversations
from proxy.admin.page import Pages
from proxy.app import App
from proxy.responses.errors import Refusal
from proxy.store.vault import Unavailable

_OPEN_PATHS = ("/metrics", "/healthz", "/readyz")
_NOT_HERE = "The admin port has nothing at this path. Clients of the API use the proxy's other port."


def admin_app(proxy: App, base_url: Callable[[], str], *, is_simulated: bool = False) -> web.Application:
    lifecycle, settings = proxy.lifecycle, proxy.lifecycle.config.settings
    conversations = Conversations(proxy.store, settings.show_summaries)
    pages = Pages(conversations, lambda: lifecycle.config, base_url, is_simulated)
    routes = web.RouteTableDef()

    def refused(request: web.Request, refusal: Refusal) -> web.Response:
        is_page = request.path in ("/", "/spend", "/requests") or request.path.startswith("/conversations/")
        response = pages.problem(refusal) if is_page else as_json({"error": refusal.error})
        response.set_status(refusal.status)
        if refusal.status == 401:
            response.headers["WWW-Authenticate"] = 'Basic realm="compaction-proxy", charset="UTF-8"'
        return response

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        proxy.books.backlog.catch_up()
        try:
            if request.path not in _OPEN_PATHS:
                check_access(settings, request)
                check_parameters(request)
            return await handler(request)
        except Refusal as refusal:
            return refused(request, refusal)
        except Unavailable:
            return refused(request, Refusal(503, "store_unavailable", "The store is not answering."))
        except web.HTTPNotFound:
            return refused(request, Refusal(404, "not_found", _NOT_HERE))
        except web.HTTPException:
            raise
        except Exception as error:
            faults.survived("request", error)
            return refused(request, Refusal(500, "proxy_error", "The proxy failed. Its log says where."))

    @routes.get("/healthz")
    async def health(request: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    @routes.get("/readyz")
    async def readiness(request: web.Request) -> web.Response:
        return (
            web.Response(text="ready\n")
            if lifecycle.is_ready
            else web.Response(status=503, text="stopping\n")
        )

    @routes.get("/metrics")
    async def scrape(request: web.Request) -> web.Response:
        return web.Response(
            body=await proxy.books.metrics.exposition(), headers={"Content-Type": CONTENT_TYPE}
        )

    app = web.Application(middlewares=[guard])
    app.add_routes(
        [*routes, *pages.routes(), *api_routes(proxy.store, conversations, lambda: lifecycle.config)]
    )
    return app
