import os
import threading
import weakref
from concurrent.futures import CancelledError

import pytest

from chunkflow.base import workers as module
from chunkflow.base.workers import Workers, core_count, stop_if_closed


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


def test_a_long_task_stops_once_its_workers_are_closed():
    def endless():
        while True:
            begun.set()
            stop_if_closed()

    begun = threading.Event()
    with Workers(1, patient=True) as workers:
        task = workers.submit(endless)
        begun.wait()
    assert isinstance(task.exception(), CancelledError)


def version_1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": f"{quota}\n", f"{folder}/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("own", "files", "cores"),
    [
        ("0::/", {"cpu.max": "400000 100000\n"}, 4),
        ("0::/", {"cpu.max": "max 100000\n"}, 64),
        ("0::/", {"cpu.max": "5000 100000\n"}, 1),
        ("0::/", {"cpu.max": "9000000 100000\n"}, 64),
        ("0::/job/step", {"job/cpu.max": "125000 50000", "job/step/cpu.max": "max 100000"}, 3),
        ("0::/a:b", {"cpu.max": "8 1", "a:b/cpu.max": "5 1", "other/cpu.max": "1 1"}, 5),
        ("5:memory:/m\n3:cpu,cpuacct:/docker/f00\n0::/", version_1("cpu,cpuacct", 250000), 3),
        ("3:cpuacct,cpu:/docker/f00", version_1("cpu", 200000), 2),
        ("2:cpuset:/b\n1:cpu:/a", version_1("cpu/a", 600000) | version_1("cpu/b", 1), 6),
        ("1:cpu:/", version_1("cpu", -1), 64),
        ("nonsense", {}, 64),
    ],
)
def test_a_container_s_cpu_quota_limits_the_cores(tmp_path, monkeypatch, own, files, cores):
    for name, content in {"own": own, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(module, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(module, "_CGROUPS", tmp_path)
    monkeypatch.setattr(module, "_cpu_quotas", module._cpu_quotas.__wrapped__)
    assert core_count() == cores
