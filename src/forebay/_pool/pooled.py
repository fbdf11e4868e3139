"""What a slot holds: a link, what it is bound to, and the account of its current lease."""

from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic, time
from typing import Any

from forebay._drivers.link import Link
from forebay._observe.sites import Site
from forebay._settings import Timeouts
from forebay._tenancy.targets import UNBOUND, TenantRoute

TRUSTED_FOR = 0.001  # a server that answered this recently is not checked at all
_PING_AFTER = 1.0  # a flow that was dropped in silence shows only in a round trip
_CLOCK_JUMP = 1.0


@dataclass(eq=False, slots=True)
class Pooled:
    link: Link
    hook: Callable[[Any], object] | None = None  # set if it must run again after each reset
    route: TenantRoute | None = None  # None while the binding is unknown
    timeouts: Timeouts | None = None
    ready_for: object = None  # the scheduler's flow that can use it with no round trip
    pristine: bool = True  # nothing has been bound or lent yet
    trusted_until: float = 0.0
    clock_offset: float = 0.0
    # The current lease, if `site` is set:
    site: Site | None = None
    scope: Callable[[], Any] | None = None  # a weak reference to its request or task, if it has one
    holder: int = 0  # a thread's ident or a task's id
    waited: float = 0.0
    taken_at: float = 0.0
    warned_about: float = 0.0  # the `taken_at` of the last lease that was logged as long

    def needs_ping(self, now: float) -> bool:
        link = self.link
        quiet = now - link.quiet_since
        if quiet < TRUSTED_FOR or not link.remote:
            return False
        # The monotonic clock stops while a machine is suspended, and the wall clock does not.
        if (
            quiet > _PING_AFTER
            or abs(time() - now - self.clock_offset) > _CLOCK_JUMP
            or not link.looks_alive()
        ):
            return True
        self.trusted_until = now + TRUSTED_FOR
        return False

    def note_answer(self) -> None:
        self.link.quiet_since = now = monotonic()
        self.clock_offset = time() - now

    def is_bound_to(self, route: TenantRoute, timeouts: Timeouts) -> bool:
        bound = self.route
        same = bound is route or (
            bound is not None and (bound.tenant, bound.binding) == (route.tenant, route.binding)
        )
        return same and self.timeouts == timeouts

    async def bind(self, route: TenantRoute, timeouts: Timeouts, deadline: float) -> None:
        """Reset, unless there is nothing to reset, and bind."""
        link, reset = self.link, not self.pristine
        self.route = self.ready_for = None
        self.pristine = False
        if self.hook is None:
            await link.bind(route.binding, timeouts, deadline, reset=reset)
        else:
            # The binding comes last, so that a search_path from the hook cannot replace the tenant's.
            if reset or timeouts != self.timeouts:
                await link.bind(UNBOUND, timeouts, deadline, reset=True)
                await link.io.within(link.run_hook(self.hook, first=False), deadline)
            await link.bind_only(route.binding, deadline)
        link.dirty = False
        self.route, self.timeouts = route, timeouts
        self.note_answer()
