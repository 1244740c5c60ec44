import gc
import os
import re
import threading
import uuid

import numpy as np
import pytest
from hypothesis import HealthCheck, is_hypothesis_test, settings

import chunkflow
from chunkflow.io.remote import service
from tests.helpers import write_hdf5
from tests.servers import S3_SIGNATURE, Bucket, Proxy, s3_server

STORE_TESTS = ("tests/store/", "tests/test_compatibility.py")
ALL_EXTRAS = re.compile(r"^pytestmark = \[?\s*pytest\.mark\.extras\b", re.MULTILINE)

# No cloud client may look for a real account, in this process or in those that it starts.
ACCOUNTS = ("AWS_", "AZURE_", "GCE_", "GOOGLE_", "STORAGE_EMULATOR", "HF_TOKEN", "HUGGING_FACE")
for name in [n for n in os.environ if n.startswith(ACCOUNTS) or n.lower().endswith("_proxy")]:
    del os.environ[name]
for name in ("AWS_EC2_METADATA_DISABLED", "NO_GCE_CHECK", "DO_NOT_TRACK"):
    os.environ[name] = "true"
os.environ["AWS_CONFIG_FILE"] = os.environ["AWS_SHARED_CREDENTIALS_FILE"] = os.devnull

# Tests flush thousands of small files, and on a disk wait for that as long as they compute.
IN_MEMORY = "/dev/shm"
if "TMPDIR" not in os.environ and os.access(IN_MEMORY, os.W_OK):
    room = os.statvfs(IN_MEMORY)
    if room.f_bavail * room.f_frsize > 4 * 2**30 and not room.f_flag & os.ST_NOEXEC:
        os.environ.setdefault("PYTEST_DEBUG_TEMPROOT", IN_MEMORY)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="Fail if any test is skipped.")


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    for item in items:
        fuzzes = is_hypothesis_test(item.obj)
        if fuzzes or item.get_closest_marker("extras") or "proxy" in item.fixturenames:
            item.add_marker("slow")
        if item.nodeid.startswith(STORE_TESTS) and not item.get_closest_marker("slow"):
            item.add_marker("stores")


def pytest_collection_finish():
    """Spare each later garbage collection a walk through all that has been imported."""
    gc.collect()
    gc.freeze()


def pytest_ignore_collect(collection_path, config):
    """Leave a file that is all `extras` unimported if none of it is wanted, as it would skip."""
    unwanted = config.option.markexpr.endswith(("not slow", "not extras"))
    if unwanted and collection_path.match("test_*.py"):
        return bool(ALL_EXTRAS.search(collection_path.read_text())) or None
    return None


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if session.config.getoption("--no-skips") and reporter and reporter.stats.get("skipped"):
        reporter.write_line("\nTests were skipped, which --no-skips forbids.", red=True)
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


@pytest.fixture(autouse=True)
def no_thread_outlives_its_test():
    def running():
        return [thread for thread in threading.enumerate() if thread.name == "chunkflow"]

    yield
    if running():
        gc.collect()
    assert not running()


@pytest.fixture(scope="session")
def data():
    """1,003 rows of three columns. `id` is the row's number."""
    random = np.random.default_rng(0)
    return {
        "id": np.arange(1003),
        "nested/tokens": random.integers(0, 4, (1003, 64)),
        "x": random.random((1003, 4, 8), np.float32),
    }


@pytest.fixture(scope="session")
def hdf5(tmp_path_factory, data):
    return write_hdf5(tmp_path_factory.mktemp("hdf5") / "data.h5", data, compression="gzip")


@pytest.fixture(scope="session")
def store(tmp_path_factory, hdf5):
    """`data` in 101 chunks of 10 rows. Tests that change a store make their own."""
    target = tmp_path_factory.mktemp("store") / "data.zarr"
    return chunkflow.convert(hdf5, target, chunks=10, shards=100).target


@pytest.fixture
def ds(store):
    return chunkflow.open_dataset(store)


@pytest.fixture
def target(tmp_path):
    return tmp_path / "out.zarr"


@pytest.fixture(scope="session")
def proxy():
    with s3_server() as port, Proxy(port, S3_SIGNATURE) as proxy:
        yield proxy


@pytest.fixture
def short_pauses(monkeypatch):
    monkeypatch.setattr(service, "PAUSES", (0.001,) * len(service.PAUSES))


@pytest.fixture
def bucket(proxy, short_pauses):
    proxy.requests, proxy.fault = [], lambda _: None
    return Bucket(proxy, f"bucket-{uuid.uuid4().hex}")
