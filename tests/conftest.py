import gc
import os
import sys
import threading

import pytest
import torch
from filelock import FileLock
from hypothesis import HealthCheck, settings

if "PYTEST_XDIST_WORKER" in os.environ:  # Idle threads spin, on cores that other workers need.
    torch.set_num_threads(1)
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # for the processes that tests start

if sys.platform == "linux":
    # Ranks outnumber the cores. A gloo thread that wakes would push aside the thread whose lock it
    # needs, and then spin on that lock. In this policy, which children inherit, it waits its turn.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

if not torch.cuda.is_available():
    # Triton reads this on import. Its interpreter then runs the portable kernel.
    os.environ["TRITON_INTERPRET"] = "1"
    # Inductor's C++ runs once, on tiny tensors. It builds faster without vectors and a pool.
    os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")

pytest.register_assert_rewrite("tests.support")

settings.register_profile(
    "ringlet",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("ringlet")


def pytest_addoption(parser):
    parser.addoption("--one-thread", action="store_true", help="Threads take turns on the GPU.")


def pytest_configure(config):
    if config.getoption("--one-thread"):  # compute-sanitizer can hang on concurrent launches.
        from ringlet.common import triton_setup
        from tests.support import threads

        triton_setup._COMPILES_IN_THREADS = False
        threads.running = threading.Semaphore(1)


def pytest_collection():
    gc.disable()  # Collecting imports the libraries, which make many objects and little garbage.


def pytest_collection_modifyitems(items):
    # The longest tests go first, so that no worker is left alone with one at the end.
    items.sort(key=lambda item: item.path.name != "test_cross_compile.py")


def pytest_collection_finish():
    from tests.support.interpreter import trim_interpreter
    from tests.support.processes import collect_less

    trim_interpreter()
    collect_less()
    gc.enable()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


def pytest_runtest_teardown(item):
    if item.get_closest_marker("gpu") and torch.cuda.is_initialized():
        torch.cuda.empty_cache()  # Ranks and other workers share the GPU.


@pytest.fixture
def plans():
    from tests.support.watching import watching_attention

    with watching_attention() as seen:
        yield seen


@pytest.fixture(scope="session")
def ranks():
    """`ranks(size, device)` is a pool of real processes, started once and shared by all tests."""
    from tests.support.processes import Ranks

    pools = {}

    def pool(size, device="cpu"):
        if (size, device) not in pools or pools[size, device].closed:
            pools[size, device] = Ranks(size, device)
        return pools[size, device]

    def close_all():
        for started in pools.values():
            if not started.closed:
                started.close()

    pool.close_all = close_all
    yield pool
    close_all()


@pytest.fixture
def much_memory(ranks, tmp_path_factory):
    """For a pretrained model on every rank. Two such tests at once wouldn't fit in 24 GB."""
    with FileLock(tmp_path_factory.getbasetemp().parent / "much-memory.lock"):
        ranks.close_all()
        yield
        ranks.close_all()
        gc.collect()


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """The folders of saved FLUX pipelines, by their number of heads."""
    from tests.support.flux import tiny_pipeline

    folders = {heads: str(tmp_path_factory.mktemp("flux")) for heads in (3, 4)}
    for heads, folder in folders.items():
        tiny_pipeline(heads).save_pretrained(folder)
    return folders
