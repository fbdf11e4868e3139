"""How often the first finding is right, for faults caused on a real server, and how often health is faulted.

Each run draws its scale from its seed; odd seeds use asyncio and even ones threads. The pool is asked once,
after a fixed time. The plain shapes also draw their driver and timeout, and are asked during and after.
For more runs or other seeds: `python -m bench.diagnosis FIRST_SEED RUNS [SCENARIO...]`.
"""

import asyncio
import logging
import sys

import testbed
from bench.faults.plain import runs
from bench.faults.rig import Rig, prepare
from bench.faults.scenarios import FAULTS, HEALTHY
from bench.report import Line, note

FIRST_SEED, RUNS = 1000, 2
_HEALTHY_FOR = 2.0


async def _is_right(server, scenario, seed):
    async with Rig(server, f"{scenario.__name__} {seed}", asynchronous=bool(seed % 2)) as rig:
        expected = await scenario(rig)
        await asyncio.sleep(expected.after if expected else _HEALTHY_FOR)
        findings = rig.diagnose()
    right = rig.is_right(findings, expected) if expected else not findings
    if not right:
        note(f"   {scenario.__name__}, seed {seed}: {[f'{f.code}: {f.summary}' for f in findings]}")
    return right


async def _measure(seeds, names=()):
    logger = logging.getLogger("forebay")
    logger.addHandler(quiet := logging.NullHandler())
    try:
        with testbed.Postgres(max_connections=100) as server:
            prepare(server)
            faults, healthy = [
                [
                    await _is_right(server, each, seed)
                    for each in kind
                    if not names or each.__name__ in names
                    for seed in seeds
                ]
                for kind in (FAULTS, HEALTHY)
            ]
    finally:
        logger.removeHandler(quiet)
    return _lines("Fourteen faults: runs", faults, "Five healthy loads: runs", healthy)


def _measure_plain(seeds, names=()):
    answers = runs.answers(seeds, names)
    for answer in answers:
        if not answer.is_right:
            note(f"   {answer.account}")
    faults, healthy = ([a.is_right for a in answers if a.is_fault is kind] for kind in (True, False))
    return _lines("Faults in short, plain loads: answers", faults, "Healthy short loads: answers", healthy)


def _lines(of_faults, faults, of_healthy, healthy):
    right, wrong = sum(faults), healthy.count(False)
    return [
        Line(
            f"{of_faults} whose first finding is right, with the right line or tenant",
            {"forebay": f"{right} of {len(faults)}"},
            target="95%",
            met=right >= 0.95 * len(faults),
        ),
        Line(
            f"{of_healthy} with any finding",
            {"forebay": f"{wrong} of {len(healthy)}"},
            target="none",
            met=not wrong,
        ),
    ]


async def accuracy(lab):
    return await _measure(range(FIRST_SEED, FIRST_SEED + RUNS)) if lab.chosen({"forebay": None}) else []


async def plain_accuracy(lab):
    return await asyncio.to_thread(_measure_plain, [FIRST_SEED]) if lab.chosen({"forebay": None}) else []


BENCHMARKS = {"diagnosis": accuracy, "diagnosis-plain": plain_accuracy}

if __name__ == "__main__":
    first, count = map(int, sys.argv[1:3])
    seeds, names = range(first, first + count), sys.argv[3:]
    for result in asyncio.run(_measure(seeds, names)) + _measure_plain(seeds, names):
        print(f"{result.workload}: {result.figures['forebay']}")
