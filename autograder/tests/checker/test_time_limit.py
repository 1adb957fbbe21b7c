import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import batch_loop, grade

from gradclinic.runner import time_limit

SWALLOWING = """while True:
            try: sum(range(1000)); time.sleep(0.01)
            except {}: pass"""
GIVING_UP = "try: time.sleep(600)\n        except BaseException: return losses"


def stopped(loop):
    result = grade("stored_outputs", batch_loop(inside=loop), timeout=0.3)
    return (result.score, result.diagnosis) == (0, "time-limit")


@pytest.mark.skipif(not hasattr(signal, "SIGALRM"), reason="needs POSIX signals")
@pytest.mark.parametrize(
    "loop",
    [
        "while True: pass",
        "while True: optimizer.step(); print(loss)",
        "time.sleep(600)",
        SWALLOWING.format("Exception"),
        SWALLOWING.format("BaseException"),
        GIVING_UP,
    ],
)
def test_an_endless_answer_is_stopped(loop):
    handler = signal.getsignal(signal.SIGALRM)
    assert stopped(loop)
    assert signal.getsignal(signal.SIGALRM) is handler
    assert grade("stored_outputs", batch_loop()).passed


@pytest.mark.parametrize("loop", ["while True: pass", SWALLOWING.format("Exception")])
def test_it_is_stopped_without_signals_as_on_windows(loop, monkeypatch):
    monkeypatch.setattr(time_limit, "_signals_work_here", lambda: False)
    assert stopped(loop)


def test_it_is_stopped_outside_the_main_thread():
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(stopped, "while True: pass").result()


def test_an_interrupt_reaches_the_caller():
    with pytest.raises(KeyboardInterrupt):
        grade("stored_outputs", batch_loop(inside="raise KeyboardInterrupt"))
