"""Properties of the rule that divides slots."""

from hypothesis import given
from hypothesis import strategies as st

from forebay._fleet.records import Usage
from forebay._fleet.sharing import Bid, divide


@st.composite
def bids(draw, largest_least=3):
    least = draw(st.integers(1, largest_least))
    demand = draw(st.just(0) | st.integers(least, 30))
    warm = demand + draw(st.integers(0, 5))
    usage = Usage(0, least, demand, warm, max(least, warm + draw(st.integers(0, 5))))
    return Bid(usage, draw(st.sampled_from([0.5, 1, 1, 2, 5])), draw(st.integers(0, 9)), draw(st.booleans()))


slots = st.integers(0, 60)
fleets = st.lists(bids(), max_size=10)
plain_fleets = st.lists(bids(largest_least=1), max_size=10)


def busy(demand, weight=1):
    return Bid(Usage(0, 1, demand, demand, demand), weight)


@given(slots, fleets)
def test_shares_fit_and_each_is_usable_and_wanted(slots, fleet):
    shares = divide(slots, fleet)
    assert sum(shares) <= slots
    for share, bid in zip(shares, fleet, strict=True):
        assert share == 0 or bid.usage.least <= share <= bid.usage.most


@given(slots, plain_fleets)
def test_no_slot_is_left_over_while_anybody_could_use_it(slots, fleet):
    assert sum(divide(slots, fleet)) == min(slots, sum(bid.usage.most for bid in fleet))


@given(slots, plain_fleets)
def test_requests_come_before_idle_sockets_and_those_before_spare_room(slots, fleet):
    pairs = list(zip(divide(slots, fleet), fleet, strict=True))
    for wish in ("demand", "warm"):
        if any(share < getattr(bid.usage, wish) for share, bid in pairs):
            assert all(share <= getattr(bid.usage, wish) for share, bid in pairs)


@given(slots, fleets)
def test_nobody_short_could_gain_from_one_that_has_more_for_its_weight(slots, fleet):
    pairs = list(zip(divide(slots, fleet), fleet, strict=True))
    for share, bid in pairs:
        if 0 < share < bid.usage.demand:
            for more, other in pairs:
                assert more <= other.usage.least or (more - 1) / other.weight <= share / bid.weight


@given(slots, plain_fleets.filter(bool), st.integers(1, 20))
def test_asking_for_more_gains_nothing_once_short(slots, fleet, more):
    first, *rest = fleet
    if (share := divide(slots, fleet)[0]) < first.usage.demand:
        greedy = first._replace(usage=Usage(0, 1, *(wish + more for wish in first.usage[2:5])))
        assert divide(slots, [greedy, *rest])[0] == share


@given(slots, plain_fleets)
def test_another_slot_costs_nobody_anything(slots, fleet):
    assert all(map(int.__le__, divide(slots, fleet), divide(slots + 1, fleet)))


@given(slots, fleets)
def test_dividing_again_moves_nothing(slots, fleet):
    shares = divide(slots, fleet)
    assert divide(slots, [bid._replace(has=has) for bid, has in zip(fleet, shares, strict=True)]) == shares


def test_the_modest_get_all_and_the_rest_goes_by_weight():
    assert divide(20, [busy(2), busy(50, weight=2), busy(50)]) == [2, 12, 6]


def test_small_bids_do_not_pass_a_large_one_whose_turn_it_is():
    large, small = Bid(Usage(0, 2, 2, 2, 2), waits=True), busy(1)._replace(waits=True)
    assert divide(2, [busy(1), large, small]) == [1, 0, 0]
