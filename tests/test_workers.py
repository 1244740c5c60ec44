import threading
import weakref

import pytest

from chunkflow.workers import Workers


def test_a_task_waits_for_those_before_it_and_urgent_ones_go_first():
    gate, order = threading.Event(), []
    with Workers(1) as workers:
        blocked = workers.submit(gate.wait, urgent=True)
        plain = workers.submit(lambda: order.append("plain"))
        last = workers.submit(lambda: order.append("last"), after=[plain], urgent=True)
        workers.submit(lambda: order.append("urgent"), after=[blocked], urgent=True)
        gate.set()
        last.result()
    assert order == ["urgent", "plain", "last"]


def test_a_failure_passes_to_the_tasks_after_it():
    with Workers(2) as workers:
        failed = workers.submit(lambda: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            workers.submit(lambda: "never", after=[failed]).result()


def test_a_finished_task_is_let_go():
    def task():
        pass

    alive = weakref.ref(task)
    with Workers(1) as workers:
        first = workers.submit(lambda: None)
        workers.submit(task, after=[first]).result()
    del task
    assert alive() is None
