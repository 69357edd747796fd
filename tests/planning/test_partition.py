from hypothesis import given
from hypothesis import strategies as st

from streamer.planning.partition import AtomicRange, RangeRequest, bundle_size, merge, partition

ranges = st.tuples(st.integers(0, 2), st.integers(0, 600), st.integers(1, 200))


def bytes_of(spans):
    return [(source, n) for source, start, stop, *_ in spans for n in range(start, stop)]


@given(
    wanted=st.lists(st.lists(ranges, max_size=6), min_size=1, max_size=5),
    bound=st.lists(st.tuples(ranges, st.booleans()), max_size=4),
    size=st.sampled_from([16, 64, 4096]),
)
def test_each_byte_and_each_atomic_range_falls_to_one_rank(wanted, bound, size):
    wants = [
        [RangeRequest(source, at, at + n, 1, False) for source, at, n in each] for each in wanted
    ]
    atomic_ranges = [AtomicRange(source, at, at + n, always) for (source, at, n), always in bound]
    assignments = partition(merge(wants), atomic_ranges, len(wants), size)
    read = [
        bytes_of(segment for bundle in assignment.bundles for segment in bundle)
        for assignment in assignments
    ]
    everything = set(bytes_of(want for each in wants for want in each))
    assert sorted(place for each in read for place in each) == sorted(everything)
    assert all(each == sorted(each) for each in read)
    assert all(
        bundle_size(bundle) <= size for assignment in assignments for bundle in assignment.bundles
    )
    for number, atomic_range in enumerate(atomic_ranges):
        covered = everything.intersection(bytes_of([atomic_range]))
        if covered or atomic_range.always:
            [holder] = [
                rank for rank, assignment in enumerate(assignments) if number in assignment.atomic
            ]
            assert covered <= set(read[holder])
