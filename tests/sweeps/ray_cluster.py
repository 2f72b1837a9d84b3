"""A Ray cluster on loopback that contacts nothing else. Import this before Ray, in a process of its own."""

import contextlib
import os
import tempfile
from unittest import mock

ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system: use loopback, and look for no other address
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_memory_monitor_refresh_ms": "0",
}


@contextlib.contextmanager
def cluster(workers):
    """Yield the cluster's address."""
    os.environ.update(ENVIRONMENT)
    os.environ.pop("RAY_ADDRESS", None)
    import ray
    from ray._private import node, services

    assert services.get_node_ip_address() == "127.0.0.1"
    with (
        tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as folder,
        mock.patch.dict(os.environ, HOME=folder),  # Ray keeps a token there
        # This server asks the clouds' metadata addresses, even with no dashboard and no statistics.
        mock.patch.object(node.Node, "start_api_server"),
    ):
        context = ray.init(
            "local",
            num_cpus=workers,
            num_gpus=0,
            resources={"TPU": 0},  # a TPU's type would be asked of a metadata address
            object_store_memory=80 << 20,
            include_dashboard=False,
            _node_ip_address="127.0.0.1",
            _temp_dir=folder,
        )
        try:
            yield context.address_info["gcs_address"]
        finally:
            ray.shutdown()
