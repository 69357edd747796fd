from hypothesis import given
from hypothesis import strategies as st

from streamer.planning.partition import Bond, Want, deal, merge, parcel_bytes

ranges = st.tuples(st.integers(0, 2), st.integers(0, 600), st.integers(1, 200))


def bytes_of(spans):
    return [(source, n) for source, start, stop, *_ in spans for n in range(start, stop)]


@given(
    wanted=st.lists(st.lists(ranges, max_size=6), min_size=1, max_size=5),
    bound=st.lists(st.tuples(ranges, st.booleans()), max_size=4),
    size=st.sampled_from([16, 64, 4096]),
)
def test_each_byte_and_each_bond_falls_to_one_rank(wanted, bound, size):
    wants = [[Want(source, at, at + n, 1, False) for source, at, n in each] for each in wanted]
    bonds = [Bond(source, at, at + n, always) for (source, at, n), always in bound]
    hands = deal(merge(wants), bonds, len(wants), size)
    read = [bytes_of(segment for parcel in hand.parcels for segment in parcel) for hand in hands]
    everything = set(bytes_of(want for each in wants for want in each))
    assert sorted(place for each in read for place in each) == sorted(everything)
    assert all(each == sorted(each) for each in read)
    assert all(parcel_bytes(parcel) <= size for hand in hands for parcel in hand.parcels)
    for number, bond in enumerate(bonds):
        covered = everything.intersection(bytes_of([bond]))
        if covered or bond.always:
            [holder] = [rank for rank, hand in enumerate(hands) if number in hand.bonds]
            assert covered <= set(read[holder])
