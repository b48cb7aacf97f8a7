from threading import Thread

from kvplug.runtime.turns import Turns


def test_a_thread_that_keeps_stepping_lets_a_waiting_one_in():
    turns, done = Turns(), []
    waiter = Thread(target=turns.take, args=[lambda: done.append("waiter")])

    def until_it_waits():
        waiter.start()
        while len(turns._queue) < 2:
            waiter.join(0.001)

    turns.take(until_it_waits)
    turns.take(lambda: done.append("stepper"))
    waiter.join()
    assert done == ["waiter", "stepper"]
