from collections import deque
from threading import Thread
from unittest.mock import Mock

import pytest

from kvplug import RequestError
from kvplug.runtime.engine import Engine
from kvplug.runtime.shared_engine import SharedEngine
from support.toy_model import Greedy, ToyModel

pytestmark = pytest.mark.fast


@pytest.fixture
def shared():
    return SharedEngine(Engine(ToyModel()))


def test_a_thread_that_keeps_stepping_lets_a_waiting_one_in(shared):
    done = []
    waiter = Thread(target=shared.in_turn, args=[lambda: done.append("waiter")])

    def until_it_waits():
        waiter.start()
        while len(shared._tickets) < 2:
            waiter.join(0.001)

    shared.in_turn(until_it_waits)
    shared.in_turn(lambda: done.append("stepper"))
    waiter.join()
    assert done == ["waiter", "stepper"]


def test_ctrl_c_while_outputs_are_routed_leaves_no_caller_waiting_for_a_lost_one(shared):
    interrupted = Mock(append=Mock(side_effect=[KeyboardInterrupt, None]))
    shared.add([Greedy([0, 1], 1)], interrupted)
    shared.add([Greedy([2], 1)], other := deque())
    with pytest.raises(KeyboardInterrupt):
        shared.step()
    assert [type(output) for output in other] == [RequestError]
