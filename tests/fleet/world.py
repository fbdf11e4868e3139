"""A fleet in virtual time: the real ledger and stakes, with a network, a store and pools that misbehave."""

import heapq
from itertools import count
from random import Random

from forebay._fleet.ledger import Ledger
from forebay._fleet.neighbours import machine_of
from forebay._fleet.records import Reply, Seen, Summary, Timing, Usage
from forebay._fleet.stake import Stake

TIMING = Timing()
LEASE = 20.0


class Store:
    """What the scripts do, in one life of a server."""

    def __init__(self, epoch, now):
        self.ledger, self.summary = Ledger(epoch), Summary()
        self.posts, self.subscribed = {}, set()
        self.clock, self.last, self.version = 0.0, now, 0

    def post(self, name, post, now):
        if now - self.last <= 1.5 * TIMING.heartbeat:
            self.clock += now - self.last
        self.last, self.posts[name] = now, (post, self.clock)
        self.subscribed.add(name)
        self.version += 1
        members = {name: Seen(*seen, name in self.subscribed) for name, seen in self.posts.items()}
        return self.version, self.clock, members

    def commit(self, version, clock, members):
        if version != self.version:
            return None
        deal = self.ledger.deal(members, clock, TIMING)
        for name in deal.dropped:
            del self.posts[name]
        self.summary = deal.summary
        return deal

    def reply(self, name, again_in):
        account = self.ledger.accounts.get(name)
        serial, share = (account.serial, account.share) if account else (0, 0)
        return Reply(self.ledger.epoch, serial, share, self.summary, again_in)


class Process:
    def __init__(self, world, name, limit, weight, least, machine):
        self.world, self.name, self.limit, self.weight, self.least = world, name, limit, weight, least
        self.machine, self.mark = machine, f"{machine or name}:{name}"
        self.stake = Stake("host", 1, limit, LEASE, self.mark)
        self.sockets = self.demand = 0
        self.cut_until = self.frozen_until = self.leased_until = self.post_at = 0.0
        self.talking = False
        self.served, self.served_at, self.longest_wait = 0.0, world.now, 0.0

    def usage(self):
        demand = self.demand and max(self.demand, self.least)
        warm = max(demand, self.sockets)
        return Usage(self.sockets, self.least, demand, warm, max(self.least, warm + 2))

    def step(self, seconds):
        world, stake = self.world, self.stake
        if world.now < self.frozen_until:
            return
        if self.sockets < min(self.usage().demand, stake.allowance):  # opening is quick, and closing slow
            self.sockets = min(self.usage().demand, stake.allowance)
        elif self.sockets > stake.allowance and world.now >= self.leased_until:
            self.sockets = max(stake.allowance, self.sockets - world.random.randrange(4))
        if self.sockets >= self.least or not self.demand:
            self.served, self.served_at = self.served + self.sockets * seconds, world.now
        self.longest_wait = max(self.longest_wait, world.now - self.served_at)
        post = stake.post(self.usage(), self.weight)
        if not self.talking and (world.now >= self.post_at or (stake.in_touch and stake.is_news(post))):
            self.talking = True
            world.soon(self.arrive, post)

    def arrive(self, post):
        world, store = self.world, self.world.store
        if store is None or world.now < self.cut_until or self.name not in world.processes:
            return self.fail()
        return world.soon(self.deal, store, post, store.post(self.name, post, world.now))

    def deal(self, store, post, table):
        world, again_in = self.world, TIMING.heartbeat * 0.9
        if store is world.store and (deal := store.commit(*table)):
            again_in = min(again_in, deal.due - store.clock)
            for name in deal.granted:
                if name in world.processes and world.random.random() >= world.loss:
                    world.processes[name].post_at = 0.0
        if world.random.random() < world.loss:
            return self.fail()
        self.post_at = world.now + again_in
        return world.soon(self.hear, post, store.reply(self.name, again_in))

    def hear(self, post, reply):
        if self.world.now < self.frozen_until:
            self.world.soon(self.hear, post, reply, after=self.frozen_until - self.world.now)
        else:
            self.stake.accept(post, reply)
            nearby = [mark.split(":") for mark in reply.summary.missing if machine_of(mark) == self.machine]
            self.stake.dead = [":".join(mark) for mark in nearby if mark[1] not in self.world.processes]
            self.talking = False

    def fail(self):
        self.stake.lose_touch(self.usage())
        self.talking, self.post_at = False, self.world.now + 0.2


class World:
    STEP = 0.02

    def __init__(self, seed, limit, loss=0.0):
        self.random, self.limit, self.loss = Random(seed), limit, loss
        self.now, self.processes, self.peak = 0.0, {}, 0
        self._events, self._numbers = [], count()
        self.start_store()

    def start_store(self):
        self.store = Store(f"epoch {next(self._numbers)}", self.now)

    def spawn(self, demand=0, *, limit=None, weight=1.0, least=1, machine=None):
        name = f"process {next(self._numbers)}"
        process = self.processes[name] = Process(self, name, limit or self.limit, weight, least, machine)
        process.demand = demand
        return process

    def kill(self, process):
        del self.processes[process.name]
        if self.store is not None:
            self.store.subscribed.discard(process.name)

    def reset(self, process, seconds):
        process.cut_until = self.now + seconds
        self.store.subscribed.discard(process.name)

    def soon(self, action, *args, after=0.0):
        is_late = self.random.random() < self.loss
        delay = after + (self.random.uniform(0, 0.5) if is_late else self.random.expovariate(1 / 0.002))
        heapq.heappush(self._events, (self.now + delay, next(self._numbers), action, args))

    def run(self, seconds):
        for _ in range(round(seconds / self.STEP)):
            until = self.now + self.STEP
            while self._events and self._events[0][0] <= until:
                self.now, _, action, args = heapq.heappop(self._events)
                action(*args)
            self.now = until
            for process in self.processes.values():
                process.step(self.STEP)
            self.peak = max(self.peak, self.sockets())

    def sockets(self):
        return sum(process.sockets for process in self.processes.values())


def storm(seed):
    """Every fault within the guarantee, at random. Returns the world once it has had time to settle."""
    world = World(seed, limit=Random(seed).choice([3, 8, 20]), loss=0.03)
    random = world.random
    calm_at = 0.0  # until then, somebody may be unable to register with a new coordinator
    for _ in range(40):
        if len(world.processes) < 2 or (random.random() < 0.3 and len(world.processes) < 7):
            limit = world.limit - (random.random() < 0.2)
            machine = random.choice([None, "a", "b"])
            world.spawn(random.randrange(25), limit=limit, least=random.choice([1, 1, 2]), machine=machine)
        process = random.choice(list(world.processes.values()))
        fault = random.choice(["load", "load", "kill", "lease", "freeze", "cut", "outage", "restart"])
        seconds = random.uniform(0, 4)
        is_settled = world.store.clock > TIMING.grace and world.now >= calm_at
        if fault == "load":
            process.demand = random.choice([0, 1, 30])
        elif fault == "kill":
            world.kill(process)
        elif fault == "lease":
            process.leased_until = world.now + seconds
        elif fault in ("freeze", "cut") and is_settled:
            calm_at = world.now + seconds
            setattr(process, "frozen_until" if fault == "freeze" else "cut_until", calm_at)
        elif fault in ("outage", "restart") and world.now >= calm_at:
            store, world.store = world.store, None
            store.subscribed.clear()
            world.run(seconds)
            world.store = store
            if fault == "restart":
                world.start_store()
        world.run(random.uniform(0, 0.6))
    world.loss = 0.0
    for process in world.processes.values():
        process.demand = 30
    world.run(TIMING.recovery + 2)
    return world
