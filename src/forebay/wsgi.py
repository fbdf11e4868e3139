"""WSGI middleware: the tenant of each request, a fair admission gate, and the pool's errors as statuses."""

import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from forebay._drivers.sockets import peer_has_closed
from forebay._pool.runtime import drive
from forebay._web.middleware import Answer, Exchange, Middleware, RequestRecord
from forebay._web.sources import Request, from_header, from_path, from_subdomain

__all__ = ["TenantMiddleware", "Request", "RequestRecord", "from_header", "from_path", "from_subdomain"]


class TenantMiddleware(Middleware[WSGIApplication]):
    """Runs each request, to the end of its body, as the tenant that `tenant(request)` names."""

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        request = _request(environ)
        if answer := self._readiness(request):
            start_response(f"{answer.status} {answer.phrase}", answer.headers)
            return [answer.body]
        exchange = _Exchange(self, request, start_response)
        try:
            with exchange:
                exchange.identify(self._source(request))
                exchange.queue()
                exchange.body = self.app(environ, exchange.start_response)
        except BaseException as error:
            try:
                exchange.recover(error)
            except BaseException:
                exchange.finish()
                raise
        if exchange.status is not None:  # else the application is a generator, which has yet to run
            exchange.leave_gate()
        return exchange

    def shutdown(self) -> None:
        """Refuse new requests, and close each connection as its lease ends."""
        if self._pool._asynchronous:
            self._stopping = True  # its connections close with their event loop
        else:
            drive(self._hang_up())


class _Exchange(Exchange):
    """Also the response's iterable. The server's thread has the tenant only while it is inside a call."""

    def __init__(self, middleware: TenantMiddleware, request: Request, start_response: StartResponse) -> None:
        super().__init__(middleware, request)
        self.body: Iterable[bytes] = ()
        self._start_response = start_response
        self._answer: Answer | None = None

    def queue(self) -> None:
        woken = threading.Lock()
        woken.acquire()

        async def wait(seconds: float) -> None:
            woken.acquire(timeout=seconds)

        drive(self.admit(woken.release, wait))

    def client_has_left(self) -> bool:
        """WSGI itself cannot tell, but some servers pass their socket."""
        environ = self.request.raw
        client = environ.get("gunicorn.socket") or environ.get("werkzeug.socket")
        return client is not None and peer_has_closed(client)

    def start_response(
        self, status: str, headers: list[tuple[str, str]], exc_info: Any = None
    ) -> Callable[[bytes], object]:
        flask_rule = getattr(self.request.raw.get("werkzeug.request"), "url_rule", None)
        self.route = self.route or getattr(flask_rule, "rule", None)
        if answer := self.answer_instead_of(int(status[:3])):
            self._begin(answer, exc_info)
            return lambda _: None
        self.status = int(status[:3])
        return self._start_response(status, headers, exc_info)

    def recover(self, error: BaseException) -> None:
        answer = self.answer_to(error)
        # Once the application has begun a response, gunicorn would add our headers to its own.
        if answer is None or self.status is not None:
            raise error
        self._begin(answer, None)

    def __iter__(self) -> Iterator[bytes]:
        chunks = None
        while self._answer is None:
            try:
                with self:
                    chunks = iter(self.body) if chunks is None else chunks
                    chunk = next(chunks, None)
            except Exception as error:
                self.recover(error)
                break
            finally:
                self.leave_gate()  # from here on the client sets the pace
            if self._answer is None:
                if chunk is None:
                    return
                yield chunk
        assert self._answer is not None
        yield self._answer.body

    def close(self) -> None:
        try:
            if close := getattr(self.body, "close", None):
                with self:
                    close()
        finally:
            self.finish()

    def _begin(self, answer: Answer, exc_info: Any) -> None:
        self._start_response(f"{answer.status} {answer.phrase}", answer.headers, exc_info)
        self._answer, self.status = answer, answer.status


def _request(environ: WSGIEnvironment) -> Request:
    headers = {
        key[5:].lower().replace("_", "-"): _text(value)
        for key, value in environ.items()
        if key.startswith("HTTP_")
    }
    return Request(
        environ.get("REQUEST_METHOD", "GET"), _text(environ.get("PATH_INFO", "")), headers, environ
    )


def _text(value: str) -> str:
    """WSGI passes bytes as Latin-1."""
    return value if value.isascii() else value.encode("latin-1", "replace").decode(errors="surrogateescape")
