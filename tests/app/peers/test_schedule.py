"""The scheduling, in simulated fleets. A simulation fails if a node never finishes."""

import pytest

from benchmarks.fleet_simulation import Fleet, simulate
from streamer_app.peers.schedule import MOST_CONTACTS

SMALL = {"model_bytes": 2**27, "link_rate": 2**26, "origin_rate": 2**26, "step": 0.02}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("nodes", "asked"), [(2, 2), (8, 8), (8, 3), (20, 20), (300, 5)])
def test_the_origin_sends_one_copy(nodes, asked, seed):
    outcome = simulate(Fleet(nodes, asked=asked, seed=seed, **SMALL))
    assert outcome.copies_from_origin == 1


def test_a_large_fleet_has_bounded_contacts_and_stays_mostly_in_its_zones():
    fleet = Fleet(120, zones=3, **SMALL)
    outcome = simulate(fleet)
    assert outcome.most_contacts <= MOST_CONTACTS < fleet.nodes
    assert outcome.copies_from_origin < 1.5
    assert outcome.between_zones < 0.45  # Two thirds, if zones were ignored.


@pytest.mark.parametrize(("nodes", "frozen"), [(8, 2), (8, 7), (40, 8)])
def test_frozen_owners_cost_only_bytes(nodes, frozen):
    assert simulate(Fleet(nodes, frozen=frozen, **SMALL)).copies_from_origin < 3


@pytest.mark.parametrize("seed", range(3))
def test_lists_that_disagree_cost_only_bytes(seed):
    assert simulate(Fleet(10, listed=0.7, seed=seed, **SMALL)).copies_from_origin < 5
