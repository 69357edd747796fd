"""When a request is given up, on a clock of the test's own."""

from types import SimpleNamespace

import pytest

from streamer.sources.http import stalls
from streamer.sources.http.stalls import TICK, ServerStats, StallDetector, StalledError

RANGE = 16 << 20


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(stalls, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


@pytest.fixture
def fetch(job, clock):
    """Plays one request, and gives the seconds after which it was given up, if it was."""
    server = ServerStats()

    def play(latency=0.03, rate=85e6, stall_at=RANGE, detector=None, lag=0.0, turn=0):
        detector, started, received = detector or StallDetector(job), clock.now, 0
        detector.ranged = True

        def wait(seconds, count):
            detector.check()
            clock.now += seconds + lag
            detector.record(count)

        try:
            detector.begin(server)
            while latency > 1e-9:
                wait(min(TICK, latency), 0)
                latency -= TICK
            detector.answered(RANGE)
            while received < RANGE:
                for _ in range(round(turn / TICK)):
                    wait(TICK, 0)
                wait(TICK, count := min(int(rate * TICK), stall_at - received))
                received += count
        except StalledError:
            return clock.now - started
        return detector.finished()

    return play


@pytest.fixture
def among_others(fetch):
    assert [fetch() for _ in range(20)] == [None] * 20
    return fetch


@pytest.mark.parametrize(
    "trouble", [{"latency": 99}, {"stall_at": 0}, {"stall_at": 1 << 20}, {"rate": 4e6}]
)
def test_a_straggler_gets_a_third_of_a_second(among_others, trouble):
    assert 0.24 < among_others(**trouble) < 0.36


@pytest.mark.parametrize("usual", [{"latency": 0.2}, {"rate": 30e6}, {"lag": 2, "latency": 0.1}])
def test_a_lesser_delay_or_a_busy_cpu_is_waited_for(among_others, usual):
    assert among_others(**usual) is None


def test_a_lone_request_gets_two_seconds(fetch):
    assert fetch(latency=99) == pytest.approx(2, abs=0.06)


def test_a_server_that_is_slow_for_all_is_left_alone(fetch):
    assert [fetch(latency=1.5, rate=2e6) for _ in range(10)] == [None] * 10
    assert fetch(latency=8, rate=1e6) is None


@pytest.mark.parametrize("slow", [{"latency": 5}, {"rate": 1e6}])
def test_patience_grows_until_a_slow_range_is_let_through(among_others, job, slow):
    detector = StallDetector(job)
    waits = list(iter(lambda: among_others(**slow, detector=detector), None))
    assert 1 <= len(waits) <= 3 and waits == sorted(waits)


def test_a_queue_at_the_server_excuses_a_late_start_but_no_stall(among_others):
    assert [among_others(latency=0.2) for _ in range(40)] == [None] * 40
    assert among_others(latency=1.2) is None
    assert among_others(stall_at=1 << 20) < 0.4


@pytest.mark.parametrize("trouble", [{"latency": 99}, {"stall_at": 1 << 20}])
def test_when_most_stall_reissuing_slows_down(among_others, trouble):
    waits = [among_others(**trouble) for _ in range(90)]
    assert waits[0] < 0.36 and max(waits) == pytest.approx(2, abs=0.15)


def test_a_server_that_sends_in_turns_is_not_asked_again_and_again(fetch):
    assert fetch() is fetch() is fetch() is None
    given_up = [fetch(turn=0.6) is not None for _ in range(60)]
    assert not any(given_up[8:])  # By then these outnumber the first three, in pauses and in rates.
    assert fetch(stall_at=1 << 20) < 2
