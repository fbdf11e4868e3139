"""A member's side of the bargain: what it may hold, and what it must tell. No I/O."""

from forebay._fleet.records import Post, Reply, Summary, Usage


class Stake:
    def __init__(self, host: str, pid: int, limit: int, lease: float, mark: str = "") -> None:
        self.allowance = 0  # must be in force in the pool before the usage for the next post is read
        self.summary = Summary()
        self.in_touch = True
        self.dead: list[str] = []
        self._grant = Post(host, pid, limit, 1.0, lease, Usage(), 0, 0, "", 0, 0, mark=mark)
        self._posted: Post | None = None

    @property
    def share(self) -> int:
        return self._grant.share

    def post(self, usage: Usage, weight: float) -> Post:
        held = max(self.share, usage.sockets)
        return self._grant._replace(usage=usage, weight=weight, held=held, dead=self.dead)

    def is_news(self, post: Post) -> bool:
        """Whether it could change a share. Anything else waits for the heartbeat."""
        old = self._posted
        if old is None or post._replace(usage=old.usage, fleet_held=old.fleet_held) != old:
            return True
        new, was, share = post.usage, old.usage, post.share
        return (
            (new.least, new.stalled, new.refused) != (was.least, was.stalled, was.refused)
            or was.demand <= share < new.demand
            or (self.summary.contended and new.demand < min(was.demand, share + 1))
            or (not self.summary.contended and (was.warm <= share < new.warm or was.most <= share < new.most))
        )

    def accept(self, post: Post, reply: Reply) -> None:
        self._posted, self.summary, self.in_touch = post, reply.summary, True
        if reply.serial:
            self._grant = self._grant._replace(
                share=reply.share, epoch=reply.epoch, serial=reply.serial, fleet_held=reply.summary.held
            )
        self.allowance = self.share

    def lose_touch(self, usage: Usage) -> None:
        """Serve on what is in use, and leave the rest of the share alone."""
        if self.in_touch:
            self.allowance = min(self.share, max(usage.sockets, usage.least))
        self.in_touch, self._posted = False, None
