"""The HTTP endpoints that the kubelet probes."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from aiohttp import web


@asynccontextmanager
async def serve_probes(
    host: str, port: int, why_unready: Callable[[], Awaitable[str | None]]
) -> AsyncIterator[None]:
    """Serves /healthz and /readyz within the block.

    The process ends when the watches or a controller do, so an event loop that answers is alive.
    """

    async def live(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def ready(_: web.Request) -> web.Response:
        reason = await why_unready()
        return web.Response(status=503, text=f"{reason}\n") if reason else web.Response(text="ok\n")

    application = web.Application()
    application.add_routes([web.get("/healthz", live), web.get("/readyz", ready)])
    runner = web.AppRunner(application, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        await web.TCPSite(runner, host, port).start()
        yield
    finally:
        await runner.cleanup()
