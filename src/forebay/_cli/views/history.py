"""The 99th percentile of each pool's waits, from one reading to the next."""

from collections import defaultdict, deque

from forebay._cli.views.scene import Scene
from forebay._observe.histogram import Histogram

_KEPT = 500

Key = tuple[str, str, str]


class History:
    def __init__(self) -> None:
        self.waits: dict[Key, deque[float | None]] = {}  # None where no request came
        self._totals: dict[tuple[Key, str], Histogram] = {}

    def add(self, scene: Scene) -> None:
        # By process: the merged total drops when a worker ends, and leaps when a silent one answers again.
        parts = defaultdict(list)
        for application in scene.applications:
            for process in application.processes:
                for report in process.reports:
                    key = application.key, report.name, report.server
                    parts[key, process.identity.token].append(report.total.wait)
        totals = {who: Histogram.merge(each) for who, each in parts.items()}
        fresh = defaultdict(list)
        for who in totals.keys() & self._totals.keys():
            fresh[who[0]].append(_since(self._totals[who], totals[who]))
        self._totals = totals
        self.waits = {each.key: self.waits.get(each.key, deque(maxlen=_KEPT)) for each in scene.patients}
        for patient in scene.patients:
            # Waits that have not ended count too, or a pool that is stuck would look calm.
            ended = fresh.get(patient.key, [patient.report.recent.wait])
            waits = Histogram.merge([*ended, patient.report.queued.wait])
            self.waits[patient.key].append(waits.quantile(0.99) if waits.count else None)


def _since(old: Histogram, new: Histogram) -> Histogram:
    counts = tuple(now - then for now, then in zip(new.counts, old.counts, strict=True))
    return new if min(counts) < 0 else Histogram(counts, max(0.0, new.sum - old.sum), new.max)
