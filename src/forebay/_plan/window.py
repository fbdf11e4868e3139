"""Other pools in virtual time: an LRU window of first-come pools. A library's one pool is a window of one."""

from collections import OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from math import inf

from forebay._plan.virtual import Tally, World

_SWEEP_INTERVAL = 60.0


@dataclass(frozen=True)
class WindowRules:
    window: float
    size: Callable[[int], float]  # of a new pool, by the count of live ones with it
    shared: bool = False  # all tenants use one pool
    kept: float = inf  # a release closes the connection if this many are idle
    timeout: float = inf
    connection_idle: float = inf
    tenant_idle: float = inf


@dataclass(eq=False, slots=True)
class _Pool:
    size: float
    used_at: float
    open: int = 0
    idle: deque[float] = field(default_factory=deque)  # since when
    waiters: deque[tuple[float, float, Tally]] = field(default_factory=deque)


class WindowPool:
    """An evicted pool still serves those who wait for it, which is kinder than most real ones."""

    def __init__(self, world: World, weight: float, rules: WindowRules) -> None:
        self.tally = Tally()
        self._world, self._weight, self._rules = world, weight, rules
        self._pools: OrderedDict[int, _Pool] = OrderedDict()

    def request(self, tenant: int, hold: float) -> None:
        world, now = self._world, self._world.now
        world.effort += 1
        self.tally.requests += 1
        pool = self._pool_of(0 if self._rules.shared else tenant, now)
        while pool.idle and now - pool.idle[0] >= self._rules.connection_idle:
            pool.idle.popleft()
            pool.open -= 1
        if pool.idle:
            pool.idle.pop()
            world.work(hold, world.costs.request_cpu, self._weight, self._release, pool)
        else:
            pool.waiters.append((now, hold, self.tally))
            self._grow(pool)

    def _pool_of(self, tenant: int, now: float) -> _Pool:
        pools, rules = self._pools, self._rules
        last_sweep = now - now % _SWEEP_INTERVAL
        while pools and last_sweep - next(iter(pools.values())).used_at >= rules.tenant_idle:
            pools.popitem(last=False)
        pool = pools.get(tenant)
        if pool is None:
            if len(pools) >= rules.window:
                pools.popitem(last=False)
            pool = pools[tenant] = _Pool(rules.size(len(pools) + 1), now)
        pools.move_to_end(tenant)
        pool.used_at = now
        return pool

    def _grow(self, pool: _Pool) -> None:
        if pool.open < pool.size and (waiter := self._next_waiter(pool)):
            world = self._world
            pool.open += 1
            self.tally.connects += 1
            world.work(
                world.costs.connect_time, world.costs.connect_cpu, self._weight, self._lend, (pool, waiter)
            )

    def _next_waiter(self, pool: _Pool) -> tuple[float, float, Tally] | None:
        while pool.waiters:
            waiter = arrived_at, _, tally = pool.waiters.popleft()
            if self._world.now - arrived_at <= self._rules.timeout:
                return waiter
            tally.waits.append(self._rules.timeout)
            tally.failures += 1
        return None

    def _lend(self, loan: tuple[_Pool, tuple[float, float, Tally]]) -> None:
        world, (pool, (arrived_at, hold, tally)) = self._world, loan
        world.effort += 1
        tally.waits.append(world.now - arrived_at)
        world.work(hold, world.costs.request_cpu, self._weight, self._release, pool)

    def _release(self, pool: _Pool) -> None:
        if len(pool.idle) >= self._rules.kept:
            pool.open -= 1
            self._grow(pool)
        elif waiter := self._next_waiter(pool):
            self._lend((pool, waiter))
        else:
            pool.idle.append(self._world.now)
