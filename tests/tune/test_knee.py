from array import array
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from forebay._tune.curve import Point, conclude
from forebay._tune.knee import knee_of, ladder
from forebay._tune.plot import plot
from forebay._tune.worker import Tally

COUNTS = ladder(64)
knees = st.sampled_from(COUNTS[:-3])


def noise(share):
    return st.lists(st.floats(1 - share, 1 + share), min_size=len(COUNTS), max_size=len(COUNTS))


def curve(knee, decay=0.0):
    return [min(count, knee) * min(1, knee / count) ** decay for count in COUNTS]


def times(values, factors):
    return [value * factor for value, factor in zip(values, factors, strict=True)]


def steps_off(found, knee):
    return abs(COUNTS.index(found) - COUNTS.index(knee))


def test_the_ladder():
    assert (ladder(1), ladder(5), ladder(17)) == ([1], [1, 2, 3, 4, 5], [1, 2, 3, 4, 6, 8, 12, 17])


@given(knees, noise(0.04))
def test_slight_noise_leaves_the_knee_where_it_is(knee, factors):
    assert knee_of(COUNTS, times(curve(knee), factors)) == knee


@given(knees, st.floats(0, 0.4), noise(0.04))
def test_a_curve_that_falls_after_its_knee(knee, decay, factors):
    assert steps_off(knee_of(COUNTS, times(curve(knee, decay), factors)), knee) <= 1


@given(knees, st.integers(1, len(COUNTS) - 2), st.floats(0.1, 3))
def test_one_wild_point_moves_the_knee_by_two_steps_at_most(knee, at, factor):
    values = curve(knee)
    values[at] *= factor
    found = knee_of(COUNTS, values)
    assert steps_off(found, knee) <= 2 if found else COUNTS.index(knee) >= len(COUNTS) - 4


@given(st.floats(0.6, 1), noise(0.08))
def test_a_rising_curve_has_no_knee(power, factors):
    assert knee_of(COUNTS, times([count**power for count in COUNTS], factors)) is None


def test_a_count_that_measured_low_is_not_the_knee():
    assert knee_of([1, 2, 3, 4, 6, 8], [165, 209, 139, 257, 141, 109]) != 3


def test_passes_that_never_agree_name_no_knee():
    rates = [[Tally(min(count, 6) * factor)] for count in COUNTS for factor in (70, 100, 130)]
    noisy = [Point.of(count, rates[3 * at : 3 * at + 3]) for at, count in enumerate(COUNTS)]
    result = conclude("db", noisy, "", None)
    assert (result.verdict, result.knee, "differ by 60%" in result.summary) == ("no-knee", None, True)


def points(knee, cores=0.05, processes=1):
    def passes(rate):
        tallies = [Tally(rate / processes, 0, array("f", [0.01]), cores)] * processes
        return [tallies, [Tally(rate / 10, 0, array("f"), cores)], tallies]

    return [Point.of(count, passes(100 * min(count, knee))) for count in COUNTS]


def test_a_disturbed_pass_is_outvoted_and_mentioned():
    result = conclude("db", points(6), "", None)
    assert (result.knee, result.points[-1].throughput) == (6, 600)
    assert "Passes differ" in result.notes[0]


@pytest.mark.parametrize(
    ("cores", "processes", "shared_cores", "verdict"),
    [(0.9, 1, None, "generator-bound"), (0.5, 2, 2, "generator-bound"), (0.5, 2, None, "knee")],
)
def test_a_busy_generator_names_no_knee(cores, processes, shared_cores, verdict):
    result = conclude("db", points(6, cores, processes), "", shared_cores)
    assert (result.verdict, result.knee is None) == (verdict, verdict != "knee")


def test_a_generator_that_gets_no_core():
    starved = [replace(point, starved=0.5) for point in points(6)]
    assert conclude("db", starved, "", None).verdict == "generator-bound"
    assert "waited for a core 50%" in conclude("db", starved, "", 2).notes[-1]


@pytest.mark.parametrize("width", [40, 60, 80, 200])
def test_the_plot_fits_and_marks_the_knee(width):
    lines = plot(conclude("db", points(6), "", None), width, "#")
    assert max(map(len, lines)) <= width
    assert [line.split()[0] for line in lines if "< knee" in line] == ["6"]
