"""ASGI middleware: the tenant of each request, a fair admission gate, and the pool's errors as statuses."""

import asyncio
import inspect
import math
import sys
from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any

from forebay._errors import Overloaded
from forebay._pool.runtime import drive
from forebay._web.middleware import Answer, Exchange, Middleware, RequestRecord
from forebay._web.sources import Request, from_header, from_path, from_subdomain

__all__ = ["TenantMiddleware", "Request", "RequestRecord", "from_header", "from_path", "from_subdomain"]

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]

_BEGINNINGS = {"http.response.start", "websocket.http.response.start", "websocket.accept", "websocket.close"}
_TRY_AGAIN_LATER, _POLICY_VIOLATION = 1013, 1008
_LONGER_THAN_A_QUICK_CALL = 0.25


class TenantMiddleware(Middleware[Callable[..., Awaitable[None]]]):
    """Runs each request or websocket as the tenant that `tenant(request)` names."""

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._lifespan(scope, receive, send)
        if scope["type"] not in ("http", "websocket"):
            return await self.app(scope, receive, send)
        exchange = _Exchange(self, scope, receive, send)
        if answer := self._readiness(exchange.request):
            return await exchange.answer(answer)
        try:
            with exchange:
                tenant = self._source(exchange.request)
                exchange.identify(await tenant if inspect.isawaitable(tenant) else tenant)
                await exchange.begin()
                await self.app(scope, exchange.receive, exchange.send)
        except Exception as error:
            answer = exchange.answer_to(error)
            if answer is None or (exchange.status is not None and not exchange.answered):
                raise
            if not exchange.answered:
                await exchange.answer(answer)
        finally:
            exchange.route = exchange.route or getattr(scope.get("route"), "path", None)
            exchange.finish()

    async def shutdown(self) -> None:
        """Refuse new requests, and close each connection as its lease ends. The lifespan's end does this."""
        self._stopping = True
        if self._pool._asynchronous:
            await self._hang_up()
        else:
            await asyncio.to_thread(drive, self._hang_up())

    def _reclaim_after(self) -> float:
        if self._pool._asynchronous:
            return super()._reclaim_after()
        # Each request let in may come to wait for a connection on one of Starlette's few threads.
        if to_thread := sys.modules.get("anyio.to_thread"):
            threads = to_thread.current_default_thread_limiter()
            if threads.borrowed_tokens * 2 >= threads.total_tokens:
                return math.inf
        return _LONGER_THAN_A_QUICK_CALL

    async def _lifespan(self, scope: Message, receive: Receive, send: Send) -> None:
        async def send_after_shutdown(message: Message) -> None:
            if message["type"].startswith("lifespan.shutdown."):  # the application's own handlers have run
                await self.shutdown()
                self._stopping = False  # the server takes no more requests, and a test may start another
            await send(message)

        await self.app(scope, receive, send_after_shutdown)


class _Exchange(Exchange):
    """Holds a permit only while the server sets the pace: not during an upload, a stream or a websocket."""

    def __init__(self, middleware: TenantMiddleware, scope: Message, receive: Receive, send: Send) -> None:
        super().__init__(middleware, _request(scope))
        self.answered = False  # by us, so what the application sends is dropped
        self._receive, self._send = receive, send
        self._read_ahead: Message | None = None
        self._listening: asyncio.Future[Message] | None = None  # for a disconnect, if the request had to wait
        headers = self.request.headers
        self._uploading = scope["type"] == "http" and (
            "transfer-encoding" in headers or headers.get("content-length", "0") != "0"
        )

    async def begin(self) -> None:
        # Most bodies come in one piece, and so queue only once.
        if self._uploading and "expect" not in self.request.headers:
            self._read_ahead = await self._receive()
            self._uploading = self._read_ahead.get("more_body", False)
        await self._queue()

    async def receive(self) -> Message:
        if self._read_ahead is not None:
            message, self._read_ahead = self._read_ahead, None
            return message
        if (listening := self._listening) is not None:
            message = await asyncio.shield(listening)
            self._listening = None
            return message
        if not self._uploading:
            return await self._receive()
        self.leave_gate()
        message = await self._receive()
        self._uploading = message.get("more_body", False)
        # One that holds a connection must not queue behind those that wait for it.
        if not (self._uploading or self.open) and self.status is None and message["type"] == "http.request":
            try:
                await self._queue()
            except Overloaded:  # answered here, since a framework would call it a bad body
                if self.status is None:
                    await self.answer(Answer(503))
                raise
        return message

    async def send(self, message: Message) -> None:
        if self.status is None and message["type"] in _BEGINNINGS:
            self.leave_gate()
            self.status = message.get("status", 101 if message["type"] == "websocket.accept" else 403)
            if answer := self.answer_instead_of(self.status):
                await self.answer(answer)
        if not self.answered:
            await self._send(message)

    async def answer(self, answer: Answer) -> None:
        self.status, self.answered = answer.status, True
        scope, kind = self.request.raw, "http.response"
        if scope["type"] == "websocket":
            kind = "websocket.http.response"
            if kind not in (scope.get("extensions") or ()):
                code = _TRY_AGAIN_LATER if answer.status == 503 else _POLICY_VIOLATION
                await self._send({"type": "websocket.close", "code": code})
                return
        headers = [(name.encode(), value.encode()) for name, value in answer.headers]
        await self._send({"type": f"{kind}.start", "status": answer.status, "headers": headers})
        await self._send({"type": f"{kind}.body", "body": answer.body})

    async def _queue(self) -> None:
        loop = asyncio.get_running_loop()
        woken = loop.create_future()

        def wake() -> None:
            if not woken.done():
                woken.set_result(None)

        async def wait(seconds: float) -> None:
            await asyncio.wait([woken, *self._listen()], timeout=seconds, return_when=asyncio.FIRST_COMPLETED)

        await self.admit(lambda: loop.call_soon_threadsafe(wake), wait)

    def _listen(self) -> list[asyncio.Future[Message]]:
        """What ends when the client next speaks. The first message is the empty body, and is kept."""
        if not self.may_be_dropped or self._uploading or self.request.raw["type"] != "http":
            return []
        listening = self._listening
        if listening is not None and listening.done() and self._read_ahead is None:
            self._read_ahead, listening = listening.result(), None
        self._listening = listening = listening or asyncio.ensure_future(self._receive())
        return [] if listening.done() else [listening]

    def client_has_left(self) -> bool:
        listening = self._listening
        return listening is not None and listening.done() and listening.result()["type"] == "http.disconnect"

    def finish(self) -> None:
        if self._listening is not None:
            self._listening.cancel()
        super().finish()


def _request(scope: Message) -> Request:
    headers: dict[str, str] = {}
    for raw_name, raw_value in scope.get("headers", ()):
        name, value = raw_name.decode("latin-1").lower(), raw_value.decode(errors="surrogateescape")
        separator = "; " if name == "cookie" else ","  # HTTP/2 sends each cookie apart
        headers[name] = headers[name] + separator + value if name in headers else value
    path, root = scope["path"], scope.get("root_path", "")
    if f"{path}/".startswith(f"{root}/"):
        path = path.removeprefix(root)
    return Request(scope.get("method", "GET"), path, headers, scope)
