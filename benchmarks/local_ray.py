"""A Ray cluster on this machine that talks to no other, for tests and benchmarks."""

import contextlib
import os
import signal
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import ClassVar
from unittest import mock

import ray
from ray.cluster_utils import Cluster

NODE_OPTIONS = {
    "num_gpus": 0,
    # A node that finds a TPU asks the metadata server about it.
    "resources": {"TPU": 0},
    "include_dashboard": False,
}


class _Cluster(Cluster):
    # Only its atexit handler refers to a node that has stopped. Newer Pythons drop those handlers
    # in a forked worker, where freeing the node's gRPC client crashes. So no node is ever freed.
    _nodes: ClassVar[list[object]] = []

    def add_node(self, **options: object) -> object:
        self._nodes.append(super().add_node(**options))
        return self._nodes[-1]


@contextlib.contextmanager
def local_ray(num_cpus: int = 2, store_megabytes: int = 200) -> Iterator[Cluster]:
    """Start a one-node cluster on loopback and connect to it. More nodes can be added."""
    with contextlib.ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        for patch in loopback_patches(Path(scratch)):
            stack.enter_context(patch)
        # Ray Train leaves a handler for Ctrl-C that would start a cluster with Ray's defaults.
        for number in (signal.SIGINT, signal.SIGTERM):
            stack.callback(signal.signal, number, signal.getsignal(number))
        cluster = _Cluster()
        stack.callback(cluster.shutdown)
        stack.callback(ray.shutdown)
        cluster.add_node(
            num_cpus=num_cpus,
            object_store_memory=store_megabytes << 20,
            # Notice a dead node sooner. A busy one still has the default time to answer.
            _system_config={"health_check_period_ms": 500},
            **NODE_OPTIONS,
        )
        ray.init(address=cluster.address, logging_level="ERROR", log_to_driver=False)
        yield cluster


def loopback_patches(home: Path) -> list[contextlib.AbstractContextManager[object]]:
    """The changes to this process, which Ray's own inherit, that keep Ray off the network."""
    # Without this file Ray asks the cloud metadata addresses where it runs, even with
    # usage statistics off.
    (home / "ray_bootstrap_config.yaml").write_text("provider:\n  type: local\n")
    environment = {
        "HOME": str(home),
        "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache"),
        "RAY_TMPDIR": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        # A Cluster reports that statistics are off. No HTTP client can open this URL.
        "RAY_USAGE_STATS_REPORT_URL": "nowhere:",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # keeps every node at 127.0.0.1
        "RAY_ENABLE_AUTO_CONNECT": "0",
    }
    return [
        mock.patch.dict(os.environ, environment),
        # Ray read the last two variables when it was imported.
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        mock.patch("ray._private.auto_init_hook.enable_auto_connect", False),
    ]
