import os

import pytest

# The real W&B client runs in the tests, and must contact nothing.
os.environ.update(
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    WANDB__DISABLE_STATS="true",
    WANDB__DISABLE_MACHINE_INFO="true",
    GLOO_SOCKET_IFNAME="lo",
)


@pytest.fixture(scope="session")
def ranks():
    from harness import RankPool

    pool = RankPool()
    yield pool
    pool.close()
