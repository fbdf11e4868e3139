"""The thread that keeps one pool in its fleet. No checkout waits for it, unless it needs a larger share."""

from __future__ import annotations

import atexit
import logging
import os
import threading
import time
import weakref
from contextlib import suppress
from random import SystemRandom
from time import monotonic
from traceback import format_exc
from typing import TYPE_CHECKING, Protocol

from forebay._errors import Unavailable
from forebay._fleet.descriptors import blank, drain
from forebay._fleet.neighbours import has_died, machine_of, own_mark
from forebay._fleet.records import Post, Reply, Usage, dump
from forebay._fleet.stake import Stake
from forebay._observe import channel
from forebay._observe.log import Log

if TYPE_CHECKING:
    from forebay._fleet.fleet import Fleet

_LOOK_EVERY = 0.1  # at a pool in use, whose warm checkouts tell nobody
_SHORTEST_ROUND = 0.002
_RETRY_EVERY = 0.2
_LAST_WORDS = 0.5  # how long an exit waits for them

_random = SystemRandom()  # an application may seed the usual one alike in all its processes
_members: set[Member] = set()
_inherited: list[Member] = []  # kept, so that no finalizer speaks for the parent


class Holder(Protocol):
    """The pool, as its member sees it."""

    log: Log

    def usage(self) -> Usage: ...

    def allow(self, sockets: int) -> None:
        """In force on return."""

    def weight(self) -> float: ...

    def is_over(self) -> bool:
        """It has no socket, and will never open another."""


def new_id() -> str:
    return f"{_random.randrange(1, 1 << 60):015x}"


class Member:
    def __init__(self, fleet: Fleet, holder: Holder) -> None:
        self._fleet, self._holder = fleet, holder
        self._pid = os.getpid()
        self._mark = own_mark()
        self.stake = Stake(os.uname().nodename, self._pid, fleet.max_connections, fleet.lease, self._mark)
        self.failure = ""  # the coordinator's last, without the details that may name hosts
        self._coordinator = fleet._connect(new_id())
        self._bell, self._rope = os.pipe()
        for end in (self._bell, self._rope):
            os.set_blocking(end, False)
            weakref.finalize(self, os.close, end).atexit = False
        self._rung = self._exiting = False
        self._said_goodbye = threading.Event()
        self._answered = ""
        self._limits = fleet.max_connections, fleet.max_connections
        self._post_at = 0.0
        _members.add(self)

    def nudge(self) -> None:
        """Have the thread look at the pool now. Safe from anywhere."""
        if not self._rung:
            self._rung = True
            with suppress(BlockingIOError):
                os.write(self._rope, b".")

    def run(self) -> None:
        news = False
        while self._pid == os.getpid():  # under gevent this is a greenlet, which lives on in a forked child
            self._rung = False
            try:
                post = self._round(news)
            except Exception:
                self._log(logging.ERROR, "its upkeep failed, and will be tried again\n%s", format_exc())
                time.sleep(_RETRY_EVERY)
                continue
            if post.left:
                self._coordinator.close()
                _members.discard(self)
            if post.left or post.exiting:
                self._said_goodbye.set()
            if post.left:
                return
            time.sleep(_SHORTEST_ROUND)
            if self._pid == os.getpid():
                pause = min(self._post_at - monotonic(), _LOOK_EVERY if post.usage.demand else float("inf"))
                news = self._coordinator.wait(pause, self._bell)
                drain(self._bell)
                self._holder.log.renew(monotonic())

    def _round(self, news: bool) -> Post:
        stake = self.stake
        post = self._post()
        while news or monotonic() >= self._post_at or post.left or (stake.in_touch and stake.is_news(post)):
            try:
                reply = self._exchange(post)
            except Unavailable as error:
                self._lose_touch(error)
                break
            if post.left:
                break
            self._accept(post, reply)
            news, posted, post = False, post, self._post()
            if (post.epoch, post.serial, post.dead) == (posted.epoch, posted.serial, posted.dead):
                return posted  # only a new grant or a death is reported at once
        return post

    def _post(self) -> Post:
        if self._holder.is_over():
            return self.stake.post(Usage(), self._holder.weight())._replace(left=True)
        return self.stake.post(self._holder.usage(), self._holder.weight())._replace(exiting=self._exiting)

    def _exchange(self, post: Post) -> Reply:
        try:
            return self._coordinator.exchange(post)
        except Unavailable:
            if not self.stake.in_touch or self._pid != os.getpid():
                raise
        return self._coordinator.exchange(post)  # an old connection may have been all that was wrong

    def _accept(self, post: Post, reply: Reply) -> None:
        was_in_touch = self.stake.in_touch
        self.stake.accept(post, reply)
        self._holder.allow(self.stake.allowance)
        nearby = (mark for mark in reply.summary.missing if machine_of(mark) == machine_of(self._mark))
        self.stake.dead = sorted(filter(has_died, nearby))
        heartbeat = self._fleet._timing.heartbeat * _random.uniform(0.8, 1.0)
        self._post_at = monotonic() + min(heartbeat, reply.again_in)
        if not was_in_touch:
            self._log(logging.WARNING, "its coordinator answers again")
        limits = reply.summary.limit, reply.summary.largest_limit
        if reply.serial and limits != self._limits:
            self._limits = limits
            if limits[0] != limits[1]:
                message = "its members disagree on max_connections, from %d to %d; the smallest holds"
                self._log(logging.WARNING, message, *limits)
            else:
                self._log(logging.INFO, "its members agree on max_connections=%d", limits[0])
        if reply.question not in ("", self._answered):
            self._answered = reply.question
            with suppress(Unavailable):
                self._coordinator.answer(reply.question, dump(channel.snapshot()))

    def _lose_touch(self, error: Unavailable) -> None:
        if self._pid != os.getpid():
            return
        was_in_touch, self.failure = self.stake.in_touch, str(error).partition(":")[0]
        self.stake.lose_touch(self._holder.usage())
        self._holder.allow(self.stake.allowance)
        self._post_at = monotonic() + _RETRY_EVERY * _random.uniform(0.5, 1.0)
        if was_in_touch:
            message = "%s; until its coordinator answers, this pool keeps to a share of %d"
            self._log(logging.WARNING, message, error, self.stake.allowance)

    def _log(self, level: int, message: str, *args: object) -> None:
        self._holder.log.write("fleet events", level, f"fleet %r: {message}", self._fleet.name, *args)


def disown_inherited() -> None:
    """A child that kept its parent's subscription open would keep a dead parent's share alive."""
    for member in list(_members):
        if member._pid != os.getpid():
            _members.discard(member)
            _inherited.append(member)
            blank([member._bell, member._rope, *member._coordinator.descriptors()])


def _say_goodbye() -> None:
    """The sockets close only with the process, so the share is freed when the coordinator sees that end."""
    members = [member for member in list(_members) if member._pid == os.getpid() and member.stake.in_touch]
    deadline = monotonic() + _LAST_WORDS
    for member in members:
        member._exiting = True
        member.nudge()
    for member in members:
        member._said_goodbye.wait(max(0.0, deadline - monotonic()))


atexit.register(_say_goodbye)
