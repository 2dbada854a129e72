import random
import threading
import time
from concurrent.futures import wait

import pytest

from corellm.frontend import job_line
from corellm.frontend.job_line import JobLine


def test_a_burst_of_quick_jobs_runs_in_order_on_one_thread(monkeypatch):
    monkeypatch.setattr(job_line, "_FEWEST_JOBS", 0)  # A busy machine must not look like slow jobs.
    go, ran = threading.Event(), []
    with JobLine(64, "test") as line:
        futures = [line.submit(go.wait)]
        futures += [
            line.submit(lambda n: ran.append((n, threading.get_ident())), n) for n in range(99)
        ]
        go.set()
        wait(futures)
    numbers, threads = zip(*ran, strict=True)
    assert numbers == tuple(range(99)) and len(set(threads)) == 1


def test_jobs_that_are_stuck_hold_up_no_others():
    go = threading.Event()
    with JobLine(64, "test") as line:
        try:
            for count in (1, 30):
                stuck = [line.submit(go.wait) for _ in range(count)]
                assert line.submit(abs, -count).result(timeout=30) == count
                assert not any(future.done() for future in stuck)
        finally:
            go.set()


def test_a_job_fails_or_is_cancelled_alone(monkeypatch):
    monkeypatch.setattr(job_line, "_FEWEST_JOBS", 0)
    go, ran = threading.Event(), []

    def leave():
        go.wait()
        raise SystemExit(3)

    with JobLine(4, "test") as line:
        first, second, third = line.submit(leave), line.submit(ran.append, 2), line.submit(abs, -1)
        assert second.cancel()
        go.set()
        assert (third.result(timeout=30), first.exception().code, ran) == (1, 3, [])


@pytest.mark.parametrize("most_threads", [1, 2, 64])
def test_every_job_runs_once_before_a_shutdown_returns(most_threads):
    draw, ran = random.Random(most_threads), []

    def job(number, seconds):
        time.sleep(seconds)
        ran.append(number)

    with JobLine(most_threads, "test") as line:
        for number in range(60):
            line.submit(job, number, draw.choice([0] * 9 + [0.05]))
            time.sleep(draw.choice([0] * 9 + [0.03]))
    assert sorted(ran) == list(range(60))
    with pytest.raises(RuntimeError, match="after shutdown"):
        line.submit(abs, 1)
