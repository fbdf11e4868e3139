"""The coordinator for many machines.

A member has two connections: one for commands, and a subscription on which it is woken. The subscription
also shows that its process exists, because the operating system closes it when that dies.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from hashlib import sha1
from math import inf
from time import monotonic
from typing import Any

from forebay._errors import ConfigError, Unavailable
from forebay._fleet import scripts
from forebay._fleet.descriptors import readable
from forebay._fleet.ledger import Ledger
from forebay._fleet.primary import Finder, Node, RedisPlace, call
from forebay._fleet.records import Post, Reply, Seen, Summary, Table, Timing, dump

_SPACING = 0.0002  # seconds between deals for each member, since a deal's cost grows with their number
_FEW = 100  # in a larger fleet, a deal checks the subscriptions only of members that are overdue
_PING_EVERY = 20.0  # or a router may forget the quiet subscription


class RedisCoordinator:
    def __init__(self, place: RedisPlace, prefix: str, member: str, timing: Timing) -> None:
        import redis

        self._errors = redis.exceptions
        self._place, self._member, self._timing = place, member, timing
        # The braces keep all that is the fleet's on one node. Channels are common to a server's databases.
        self._key = f"{{{prefix}{place.connection(None).db}}}"
        self._finder = Finder(place, self._key)
        self._node: Node | None = None
        self._ask_again_at = 0.0
        self._commands: Any = None
        self._news: Any = None
        self._subscribed = self._awaits_pong = False
        self._ping_at = 0.0

    def exchange(self, post: Post) -> Reply:
        with self._connected(subscribe=True):
            arguments = self._member, dump(post), 1.5 * self._timing.heartbeat, int(post.left)
            epoch, grant, summary, again_in, question, whole = self._run(scripts.POST, self._key, *arguments)
            serial, share = map(int, grant.split())
            pause = float(again_in) if float(again_in) >= 0 else self._timing.heartbeat
            reply = Reply(
                epoch.decode(), serial, share, Summary(*json.loads(summary)), pause, question.decode()
            )
            return self._deal(whole.decode().split("\n"), reply) if whole else reply

    def wait(self, seconds: float, bell: int) -> bool:
        if not self._subscribed:
            readable([bell], seconds)
            return False
        try:
            self._ping()
            if not self._news.can_read(0):
                news = self._news._sock.fileno()
                if news not in readable([bell, news], seconds):
                    return False
            while self._news.can_read(0):
                self._awaits_pong = False
                if self._news.read_response()[0] == b"sunsubscribe":  # the key has moved to another node
                    self._hang_up()
                    break
        except (self._errors.RedisError, OSError):
            self._hang_up()
        return True

    def answer(self, question: str, report: str) -> None:
        with self._connected():
            self._run(scripts.ANSWER, f"{self._key}:answers:{question}", self._member, report)

    def table(self) -> Table:
        with self._connected():
            fields = _paired([word.decode() for word in call(self._commands, "HGETALL", self._key)])
            summary = Summary(*json.loads(fields.get("summary", "[]")))
            return Table(float(fields.get("clock", 0)), self._members(fields, suspect_after=-1), summary)

    def ask(self, question: str, members: list[str]) -> None:
        with self._connected():
            self._run(scripts.ASK, self._key, self._sharded("PUBLISH"), question, *members)

    def answers(self, question: str) -> dict[str, str]:
        with self._connected():
            words = call(self._commands, "HGETALL", f"{self._key}:answers:{question}")
            return _paired([word.decode() for word in words])

    def descriptors(self) -> list[int]:
        connections = (self._commands, self._news, self._finder.sentinel)
        return [sock.fileno() for each in connections if (sock := getattr(each, "_sock", None))]

    def close(self) -> None:
        self._hang_up()
        self._finder.pass_on()
        if self._news is not None:
            self._news.disconnect()

    def _deal(self, words: list[str], reply: Reply) -> Reply:
        fields = _paired(words)
        now = float(fields["clock"])
        ledger = Ledger.load(fields["ledger"]) if "ledger" in fields else Ledger(reply.epoch)
        members = self._members(fields, suspect_after=1.25 * self._timing.heartbeat)
        deal, accounts = ledger.deal(members, now, self._timing), ledger.accounts
        spacing = _SPACING * len(members)
        commit = {
            "epoch": reply.epoch,
            "version": fields["version"],
            "dealer": self._member,
            "publish": self._sharded("PUBLISH"),
            "dropped": {name: fields[f"t:{name}"] for name in deal.dropped},
            "grants": {name: f"{accounts[name].serial} {accounts[name].share}" for name in deal.granted},
            "summary": dump(deal.summary),
            "due": deal.due,
            "spacing": spacing,
        }
        changed = self._run(scripts.COMMIT, self._key, dump(commit), ledger.dump())
        if changed is None:
            return reply._replace(again_in=spacing)
        if (own := accounts.get(self._member)) is not None:
            reply = reply._replace(serial=own.serial, share=own.share)
        again_in = spacing if changed == b"1" else max(spacing, deal.due - now)
        return reply._replace(summary=deal.summary, again_in=again_in)

    def _members(self, fields: dict[str, str], suspect_after: float) -> dict[str, Seen]:
        members = {
            name[2:]: Seen(Post.load(json.loads(text)), float(fields[f"t:{name[2:]}"]))
            for name, text in fields.items()
            if name.startswith("p:")
        }
        since = float(fields.get("clock", 0)) - suspect_after
        if len(members) <= _FEW:
            since = inf
        if suspects := [name for name, seen in members.items() if seen.at < since or seen.post.exiting]:
            count = "SHARDNUMSUB" if self._finder.in_cluster else "NUMSUB"
            counts = call(self._commands, "PUBSUB", count, *(f"{self._key}:{name}" for name in suspects))
            for name, subscribers in zip(suspects, counts[1::2], strict=True):
                members[name] = members[name]._replace(connected=bool(subscribers))
        return members

    def _run(self, script: str, key: str, *arguments: object) -> Any:
        try:
            return call(self._commands, "EVALSHA", _digest(script), 1, key, *arguments)
        except self._errors.NoScriptError:
            return call(self._commands, "EVAL", script, 1, key, *arguments)

    def _sharded(self, command: str) -> str:
        return f"S{command}" if self._finder.in_cluster else command

    @contextmanager
    def _connected(self, *, subscribe: bool = False) -> Iterator[None]:
        try:
            self._follow_sentinel()
            if self._commands is None:
                self._node = self._finder.search()
                self._commands = self._place.connection(self._node)
            if subscribe and not self._subscribed:
                self._subscribe()
            yield
        except (self._errors.RedisError, OSError, ConfigError) as error:
            self._hang_up()
            self._finder.pass_on()
            # These say what the login lacks, or why TLS failed. An unknown AUTH is quoted with its password.
            telling = self._errors.ResponseError, self._errors.ConnectionError, ConfigError
            is_telling = isinstance(error, telling)
            detail = f": {error}".partition("with args")[0].rstrip("., ") if is_telling else ""
            raise Unavailable(f"Redis failed with {type(error).__name__}{detail}") from None

    def _follow_sentinel(self) -> None:
        """A replaced primary goes on answering for a while, as if nothing had happened."""
        if not self._place.service or self._commands is None or monotonic() < self._ask_again_at:
            return
        try:
            has_moved, pause = self._finder.primary() != self._node, 0.5
        except (self._errors.RedisError, OSError, ConfigError):
            has_moved, pause = False, 1.5
            self._finder.pass_on()
        self._ask_again_at = monotonic() + pause * self._timing.heartbeat
        if has_moved:
            self._hang_up()

    def _subscribe(self) -> None:
        fresh = self._place.connection(self._node)
        try:
            call(fresh, self._sharded("SUBSCRIBE"), f"{self._key}:{self._member}")
        except BaseException:
            fresh.disconnect()
            raise
        stale, self._news, self._subscribed = self._news, fresh, True
        self._ping_at, self._awaits_pong = monotonic() + _PING_EVERY, False
        if stale is not None:
            stale.disconnect()

    def _ping(self) -> None:
        if monotonic() >= self._ping_at:
            if self._awaits_pong:
                raise TimeoutError
            self._news.send_command("PING")
            self._ping_at, self._awaits_pong = monotonic() + _PING_EVERY, True

    def _hang_up(self) -> None:
        """The subscription stays open until another has taken its place, or we would pass for dead."""
        commands, self._commands, self._subscribed = self._commands, None, False
        if commands is not None:
            commands.disconnect()


def _paired(words: list[str]) -> dict[str, str]:
    return dict(zip(words[::2], words[1::2], strict=True))


@cache
def _digest(script: str) -> str:
    return sha1(script.encode(), usedforsecurity=False).hexdigest()
