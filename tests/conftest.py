import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

pytest_plugins = ["tests.gcs_fixtures", "tests.gpu"]

ROOT = Path(__file__).parent.parent


@pytest.fixture(scope="session")
def shared_data():
    """Public data sets that lie beside the checkout. Tests that use them skip without them."""
    path = ROOT.parent / "shared" / "data"
    if not path.is_dir():
        pytest.skip("../shared/data is absent")
    return path


@pytest.fixture(scope="session")
def ray_cluster():
    """The one local Ray that tests share."""
    import ray

    from tests.gpu import IS_ON_GPU

    os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112  (or workers starve on a small machine)
    ray.init(
        address="local",
        num_cpus=4,
        num_gpus=None if IS_ON_GPU else 2,  # Ray only counts them
        object_store_memory=2**30,
        include_dashboard=False,
        _system_config={"event_stats_print_interval_ms": 2000},  # for unreclaimable_bytes
        runtime_env={"env_vars": {"PYTHONPATH": os.pathsep.join([str(ROOT)])}},
    )
    yield
    ray.shutdown()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that need a Ray run in one process, while another runs all the rest."""
    for item in items:
        if {"ray_cluster", "head"} & set(item.fixturenames):
            item.add_marker(pytest.mark.xdist_group("ray"))
