import signal
import threading

import pytest

from draftloop.storage.signals import uninterrupted


def test_ctrl_c_waits_for_the_outermost_block_and_is_not_lost():
    before, reached = signal.signal(signal.SIGINT, signal.default_int_handler), []
    try:
        with pytest.raises(KeyboardInterrupt), uninterrupted():
            with uninterrupted():
                signal.raise_signal(signal.SIGINT)
            reached.append("the end")
    finally:
        signal.signal(signal.SIGINT, before)
    assert reached


def test_a_signal_ignored_by_nohup_stays_ignored_for_processes_started_in_the_block():
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with uninterrupted():
            assert signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    finally:
        signal.signal(signal.SIGHUP, before)


def test_ctrl_c_reaches_a_block_that_hangs_but_lets_a_quick_one_finish():
    before, reached = signal.signal(signal.SIGINT, signal.default_int_handler), []
    try:
        with pytest.raises(KeyboardInterrupt), uninterrupted(at_most=600):
            signal.raise_signal(signal.SIGINT)
            reached.append("the end")
        with pytest.raises(KeyboardInterrupt), uninterrupted(at_most=0.01), uninterrupted(600):
            signal.raise_signal(signal.SIGINT)
            threading.Event().wait()
        assert signal.getsignal(signal.SIGINT) == signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, before)
    assert reached
