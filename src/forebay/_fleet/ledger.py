"""Who may hold what. It takes `now` as an argument and does no I/O.

1. An account's `claim` is never below the sockets that its member has or may open. It falls only when the
   member, having seen its latest grant, posts that it holds less.
2. A share rises only while all claims together stay within the limit.
3. A ledger belongs to one epoch: one life of one coordinator. A new one cannot know who holds what, so at
   first it deals only the slots that members of an earlier epoch bring along.
4. The one leap of faith is `_gone`. If the server then refuses connections, it is taken back.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from math import inf
from typing import NamedTuple

from forebay._fleet.neighbours import machine_of
from forebay._fleet.records import Post, Seen, Summary, Timing, dump
from forebay._fleet.sharing import Bid, divide

_IDLE, _WAITING, _CALLED, _SERVED = range(4)
_STUCK_AFTER = 0.5  # a member that stays above its share for longer is not about to give anything back
_LONGEST_TURN = 4  # in usual turns
_LONG_AGO = 1000.0
_SMALLEST_STEP = 4
_DOUBTED_FOR, _HEEDED_FOR = 600.0, 5.0


@dataclass(slots=True)
class Account:
    share: int
    claim: int
    serial: int = 0
    state: int = _IDLE
    since: float = 0.0  # when it entered that state
    over_since: float | None = None
    hung_up_at: float | None = None


class Deal(NamedTuple):
    granted: list[str]  # members with a new grant
    dropped: list[str]
    summary: Summary
    due: float  # when to deal again, though nothing changes


@dataclass(slots=True)
class Ledger:
    epoch: str
    serial: int = 0
    accounts: dict[str, Account] = field(default_factory=dict)
    brought: dict[str, int] = field(default_factory=dict)  # slots from an earlier epoch, by member
    expected: int = 0  # what those members say that the whole fleet held
    presumed: dict[str, tuple[int, float]] = field(default_factory=dict)  # dead: their sockets, and when
    ceiling: int = 0  # what the server has room for beside those
    ceiling_until: float = 0.0

    @classmethod
    def load(cls, text: str) -> Ledger:
        epoch, serial, accounts, *rest = json.loads(text)
        return cls(epoch, serial, {name: Account(*row) for name, row in accounts.items()}, *rest)

    def dump(self) -> str:
        rows = {
            name: (a.share, a.claim, a.serial, a.state, a.since, a.over_since, a.hung_up_at)
            for name, a in self.accounts.items()
        }
        doubts = self.presumed, self.ceiling, self.ceiling_until
        return dump((self.epoch, self.serial, rows, self.brought, self.expected, *doubts))

    def deal(self, members: Mapping[str, Seen], now: float, timing: Timing) -> Deal:
        """`now` counts from the start of the epoch."""
        self.serial += 1
        due = [now + timing.heartbeat]
        for name, seen in members.items():
            self._take_in(name, seen, now, timing)
        dropped, missing = self._gone(members, now, timing)
        for name in dropped:
            # By its claim, since it may have opened sockets after its last post.
            claim, post = self.accounts.pop(name).claim, members[name].post
            if claim and not (post.exiting or post.left):
                self.presumed[name] = claim, now
        posts = {name: members[name].post for name in self.accounts}
        limits = [post.limit for post in posts.values()] or [0]
        slots = limit = min(limits)

        brought = sum(self.brought.values())
        ends_at = timing.recovery if brought < self.expected else timing.grace
        if recovering := now < ends_at and brought < limit:
            slots = brought
            due.append(ends_at)
        if now >= timing.recovery:
            if brought < self.expected:
                self.presumed["never registered"] = self.expected - brought, now
            self.brought, self.expected = {}, 0

        # Whoever is out of touch keeps what it has, and is offered nothing.
        present = {name: post for name, post in posts.items() if _is_present(members[name], now, timing)}
        slots = min(slots, self._room_on_server(present, limit, now))
        out_of_reach = sum(a.claim for name, a in self.accounts.items() if name not in present)
        targets = self._targets(present, max(0, slots - out_of_reach), now, timing, due)
        granted = self._move_towards(targets, present, slots)
        for name, post in present.items():
            self._note_state(self.accounts[name], post, now)

        contended = any(targets[name] < post.usage.demand for name, post in present.items())
        unsettled = (a.over_since is not None or a.hung_up_at is not None for a in self.accounts.values())
        if any(unsettled) or any(post.exiting for post in posts.values()):
            due.append(now + timing.heartbeat / 4)
        held = sum(account.claim for account in self.accounts.values())
        held = max(held, recovering * self.expected)
        summary = Summary(limit, max(limits), held, contended, recovering, missing)
        return Deal(granted, dropped, summary, min(due))

    def _take_in(self, name: str, seen: Seen, now: float, timing: Timing) -> None:
        post, account = seen.post, self.accounts.get(name)
        if account is None:
            account = self.accounts[name] = Account(post.share, post.held)
            self.presumed.pop(name, None)
            if post.epoch not in ("", self.epoch) and now < timing.recovery:
                self.brought.setdefault(name, post.held)
                self.expected = max(self.expected, post.fleet_held)
        account.claim = max(post.held, account.share if self._has_seen(account, post) else account.claim)
        if seen.connected:
            account.hung_up_at = None
        elif account.hung_up_at is None:
            account.hung_up_at = now
        self._note_state(account, post, now)

    def _gone(self, members: Mapping[str, Seen], now: float, timing: Timing) -> tuple[list[str], list[str]]:
        """The members to drop, and the marks of those that their neighbours should look for.

        A process that is frozen, or whose packets are lost, does not hang up. One that dies does, but so
        does one whose connections are reset, which still has its sockets. Only a neighbour can tell.
        """
        present = [seen.post for seen in members.values() if _is_present(seen, now, timing)]
        watched = {machine_of(post.mark) for post in present if post.mark}
        dead = {mark for post in present for mark in post.dead}
        waits = [now - account.since for account in self.accounts.values() if account.state == _WAITING]
        is_needed = max(waits, default=0) > timing.heartbeat
        dropped, missing = [], []
        for name, (post, heard_at, _) in members.items():
            hung_up_at, patience = self.accounts[name].hung_up_at, post.lease
            if hung_up_at is not None and machine_of(post.mark) in watched:
                missing.append(post.mark)
            if hung_up_at is not None and now - hung_up_at >= timing.linger:
                if post.exiting or (post.mark in dead and waits):
                    patience = -inf
                elif post.mark in dead:  # the server may still be running its statements
                    patience = timing.gone_when_needed
                elif machine_of(post.mark) not in watched:
                    patience = timing.gone_when_needed if is_needed else timing.gone
            if post.left or now - heard_at > min(patience, post.lease):
                dropped.append(name)
        return dropped, missing

    def _room_on_server(self, posts: dict[str, Post], limit: int, now: float) -> int:
        """Otherwise whoever was given a frozen member's slots would be refused for as long as that lasts."""
        self.presumed = {
            name: entry for name, entry in self.presumed.items() if now - entry[1] < _DOUBTED_FOR
        }
        if self.presumed and now >= self.ceiling_until and any(post.usage.refused for post in posts.values()):
            self.presumed = {name: (sockets, now) for name, (sockets, _) in self.presumed.items()}
            admitted = sum(post.usage.sockets - post.usage.opening for post in posts.values())
            self.ceiling = max(1, admitted, limit - sum(sockets for sockets, _ in self.presumed.values()))
            self.ceiling_until = now + _HEEDED_FOR
        return self.ceiling if self.presumed and now < self.ceiling_until else limit

    def _has_seen(self, account: Account, post: Post) -> bool:
        return (post.epoch, post.serial) == (self.epoch, account.serial)

    def _note_state(self, account: Account, post: Post, now: float) -> None:
        if not post.usage.demand:
            state = _IDLE
        elif account.share < min(post.usage.least, post.limit):
            state = _WAITING
        elif account.state == _SERVED or self._has_seen(account, post):
            state = _SERVED
        else:
            state = _CALLED  # its turn starts when it knows
        if post.usage.stalled:  # it goes first, but only until it can finish what it has begun
            account.state, account.since = _SERVED, now - _LONG_AGO
        elif state != account.state:
            account.state, account.since = state, now
        if account.claim <= account.share:
            account.over_since = None
        elif account.over_since is None:
            account.over_since = now

    def _targets(
        self, posts: dict[str, Post], slots: int, now: float, timing: Timing, due: list[float]
    ) -> dict[str, int]:
        accounts = self.accounts
        weights = [post.weight for post in posts.values() if post.usage.demand]
        turn_per_weight = timing.turn * len(weights) / (sum(weights) or 1)
        turn_ends = {
            name: accounts[name].since + min(turn_per_weight * post.weight, _LONGEST_TURN * timing.turn)
            for name, post in posts.items()
            if accounts[name].state == _SERVED
        }

        def place(name: str) -> tuple[int, float, str]:
            if posts[name].usage.stalled:
                return -1, -accounts[name].share, name
            if accounts[name].state == _WAITING:
                return 1, accounts[name].since, name
            ends_at = turn_ends.get(name, now + timing.turn)
            return (0 if now < ends_at else 2), -ends_at, name

        def divide_among(names: list[str], slots: int) -> dict[str, int]:
            bids = []
            for name in names:
                usage, account = posts[name].usage, accounts[name]
                if usage.least > slots:  # it cannot have that many, and may get by with fewer
                    usage = usage._replace(least=max(1, slots))
                bids.append(Bid(usage, posts[name].weight, account.share, account.state == _WAITING))
            return dict(zip(names, divide(slots, bids), strict=True))

        order = sorted(posts, key=place)
        targets = divide_among(order, slots)
        stuck = {
            name
            for name in order
            if (since := accounts[name].over_since) is not None
            and now - since > _STUCK_AFTER
            and accounts[name].claim > targets[name]
        }
        if stuck:  # the others share what can be had, or some would wait for these very slots
            kept = sum(accounts[name].claim for name in stuck)
            targets |= divide_among([name for name in order if name not in stuck], max(0, slots - kept))
        if any(post.usage.demand and not targets[name] for name, post in posts.items()):
            due.extend(ends_at for ends_at in turn_ends.values() if ends_at > now)
        return targets

    def _move_towards(self, targets: dict[str, int], posts: dict[str, Post], slots: int) -> list[str]:
        """Lower shares at once, and raise them as far as free slots go: the neediest first."""
        accounts, granted = self.accounts, []
        free = slots - sum(account.claim for account in accounts.values())

        def need(name: str) -> tuple[bool, float]:
            return accounts[name].share >= posts[name].usage.demand, accounts[name].share / posts[name].weight

        for name in sorted(targets, key=need):
            account, share = accounts[name], targets[name]
            if share > account.share:
                # In steps, each acknowledged, so that a member that has just frozen is not given everything.
                step = max(_SMALLEST_STEP, account.claim, posts[name].usage.least)
                if account.serial and not self._has_seen(account, posts[name]):
                    step = 0
                share = min(share, account.claim + min(free, step)) if free >= 0 else account.share
                if share < min(posts[name].usage.least, targets[name]):
                    share = account.share
            if share > account.claim:
                free -= share - account.claim
                account.claim = share
            if share != account.share or not account.serial:
                account.share, account.serial = share, self.serial
                granted.append(name)
        return granted


def _is_present(seen: Seen, now: float, timing: Timing) -> bool:
    return seen.connected and now - seen.at < 2.5 * timing.heartbeat
