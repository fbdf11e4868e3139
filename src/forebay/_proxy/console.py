"""The `pgbouncer` database: who may enter it, and its commands."""

from __future__ import annotations

import asyncio
import re
from time import monotonic
from typing import TYPE_CHECKING

from forebay._errors import ConfigError
from forebay._observe.log import logger
from forebay._proxy import wire
from forebay._proxy.console_tables import SERVER_VERSION, Table, Tables
from forebay._proxy.wire import WireError

if TYPE_CHECKING:
    from forebay._proxy.accounts import Accounts
    from forebay._proxy.client_login import Login
    from forebay._proxy.service import Service

_MOST_SESSIONS = 100
_ROWS_AT_ONCE = 200
_WORD = re.compile(r"""--[^\n]*|/\*.*?(?:\*/|\Z)|"(?:[^"]|"")*"|'(?:[^']|'')*'|[^\s;"'=]+|\S""", re.DOTALL)
_PARAMETERS = {
    b"server_version": SERVER_VERSION.encode() + b"/bouncer",
    b"client_encoding": b"UTF8",
    b"server_encoding": b"UTF8",
    b"DateStyle": b"ISO",
    b"TimeZone": b"GMT",
    b"standard_conforming_strings": b"on",
    b"integer_datetimes": b"on",
}
_SET_BY_DRIVERS = ("application_name", "client_encoding", "datestyle", "extra_float_digits", "timezone")
# How many words may follow each command that needs admin_users.
_ARGUMENTS = {
    **dict.fromkeys(("PAUSE", "RESUME", "RECONNECT", "WAIT_CLOSE"), (0, 1)),
    **dict.fromkeys(("KILL", "DISABLE", "ENABLE"), (1,)),
    **dict.fromkeys(("RELOAD", "SHUTDOWN"), (0,)),
}


class Consoles:
    def __init__(self, service: Service) -> None:
        self.service = service
        self.sessions: set[Session] = set()
        self.tables = Tables(service)

    def admit(self, login: Login) -> None:
        session = Session(self, login)
        if not session.may_read:
            raise WireError("28000", "not allowed: the console is for admin_users and stats_users")
        if len(self.sessions) >= _MOST_SESSIONS:
            raise WireError("53300", f"the console has {_MOST_SESSIONS} clients already")
        self.sessions.add(session)
        self.service.spawn(session.run())

    def review(self, before: Accounts) -> None:
        """After a reload, disconnect those who could no longer log in."""
        for session in list(self.sessions):
            login = session.login
            known = self.service.still_admits(login.channel.transport, login.user, login.database, before)
            if not (login.is_owner or (known and session.may_read)):
                session.end(WireError("57P01", "terminating connection: a reload has withdrawn this login"))

    def close(self) -> None:
        for session in list(self.sessions):
            session.end(WireError("57P01", "terminating connection: the proxy is shutting down"))


class Session:
    def __init__(self, consoles: Consoles, login: Login) -> None:
        self.login = login
        self.connected_at = self.requested_at = monotonic()
        self._consoles = consoles
        self._service = consoles.service
        self._channel = login.channel

    @property
    def may_administer(self) -> bool:
        """Under `auth_type = any` a name proves nothing, but PgBouncer takes it at its word too."""
        return self.login.is_owner or self.login.user in self._service.config.admin_users

    @property
    def may_read(self) -> bool:
        config = self._service.config
        return self.may_administer or self.login.user in config.stats_users or config.auth_type == "any"

    def end(self, reason: WireError) -> None:
        self._channel.send(reason.response())
        self._channel.transport.close()

    async def run(self) -> None:
        channel = self._channel
        status = b"".join(wire.parameter_status(*pair) for pair in _PARAMETERS.items())
        channel.send(wire.authentication(wire.AUTH_OK) + status + wire.message(b"K", bytes(8)) + wire.READY)
        try:
            while (message := await channel.message())[0] != b"X" and channel.is_open:
                self.requested_at = monotonic()
                if message[0] == b"Q":
                    await self._answer(message[1].rstrip(b"\0").decode(errors="replace"))
                else:
                    raise WireError("0A000", "the console speaks only the simple query protocol")
        except WireError as error:
            self.end(error)
        except OSError:
            pass
        finally:
            self._consoles.sessions.discard(self)
            channel.transport.close()

    async def _answer(self, text: str) -> None:
        commands: list[list[str]] = [[]]
        for word in _WORD.findall(text):
            if word == ";":
                commands.append([])
            elif not word.startswith(("--", "/*")):
                commands[-1].append(word)
        try:
            if not any(commands):
                self._channel.send(wire.message(b"I"))
            for verb, *words in filter(None, commands):
                await self._obey(verb.upper(), words)
                self._channel.send(wire.command_complete(verb.upper()))
                await self._give_way()
        except WireError as error:
            self._channel.send(error.response("ERROR"))
        self._channel.send(wire.READY)
        await self._give_way()

    async def _obey(self, verb: str, words: list[str]) -> None:
        if verb == "SHOW" and len(words) == 1 and (table := self._consoles.tables.named(words[0].lower())):
            await self._send(table)
        elif verb == "SET" and words:
            if words[0].lower() not in _SET_BY_DRIVERS:
                raise wire.violation("SET is not supported; change the file and RELOAD")
        elif len(words) in _ARGUMENTS.get(verb, ()):
            if not self.may_administer:
                raise WireError("42501", "admin access needed")
            name = _unquoted(words[0]) if words else None
            if name == "":
                raise wire.violation("the database's name is empty, or its quote is not closed")
            logger.info("console: %s%s by %s", verb, f" {name!r}" if name else "", self.login)
            await self._administer(verb, name)
        else:
            raise wire.violation(f"invalid command {' '.join([verb, *words])[:100]!r}, use SHOW HELP;")

    async def _administer(self, verb: str, name: str | None) -> None:
        service, relay = self._service, self._service.relay
        is_held = name in relay.paused or name in service.disabled  # perhaps since before a reload
        if name is not None and not is_held and service.config.database(name) is None:
            raise WireError("3D000", f"no such database: {name}")
        match verb, name:
            case "PAUSE", _:
                await relay.pause(name)
                if name not in relay.paused:
                    raise WireError("57014", "the pause was ended by RESUME before it was complete")
            case "RESUME", _:
                if name not in relay.paused and (name or not relay.paused):
                    raise wire.violation(f"database {name} is not paused" if name else "pooler is not paused")
                relay.resume(name)
            case "RELOAD", _:
                try:
                    await service.reload()
                except ConfigError as error:
                    raise WireError("F0000", f"the old configuration stays: {error}") from None
            case "RECONNECT", _:
                relay.reconnect(name)
            case "WAIT_CLOSE", _:
                while relay.has_servers_to_close(name) and not self._channel.lost:  # noqa: ASYNC110
                    await asyncio.sleep(0.05)
            case "KILL", str():
                relay.kill(name)
                await relay.pause(name)
            case "DISABLE", str():
                service.disabled.add(name)
            case "ENABLE", str():
                service.disabled.discard(name)
            case "SHUTDOWN", _:
                service.stop()

    async def _send(self, table: Table) -> None:
        self._channel.send(wire.row_description(table.columns))
        batch = []
        for row in table.rows:
            batch.append(
                wire.data_row(None if cell is None else str(cell).encode(errors="replace") for cell in row)
            )
            if len(batch) == _ROWS_AT_ONCE:
                self._channel.send(b"".join(batch))
                batch.clear()
                await self._give_way()
        self._channel.send(b"".join(batch))

    async def _give_way(self) -> None:
        """To the other clients, and to a reader that is slow."""
        await asyncio.sleep(0)
        await self._channel.drain()


def _unquoted(word: str) -> str:
    return word[1:-1].replace(word[0] * 2, word[0]) if word[0] in "\"'" else word
