"""The test cluster keeps off the network. Nothing here tries a connection to find out."""

import contextlib
import os
import sys
from pathlib import Path

import pytest
import ray
import requests
from ray._common.usage import usage_lib
from ray._private import auto_init_hook, ray_constants

from benchmarks.local_ray import loopback_patches


@pytest.fixture
def looks_up_metadata(monkeypatch):
    """Whether Ray's own code would ask the metadata addresses, given a home folder."""
    calls = []
    monkeypatch.setattr(usage_lib, "get_cloud_from_metadata_requests", lambda: calls.append(1))
    monkeypatch.setattr(usage_lib, "requests", None)  # in case Ray finds another way to ask

    def looks_up(home):
        calls.clear()
        usage_lib.get_cluster_config_to_report(str(Path(home, "ray_bootstrap_config.yaml")))
        return bool(calls)

    return looks_up


def assert_confined(environment, looks_up_metadata):
    assert not looks_up_metadata(environment["HOME"])
    assert environment["RAY_USAGE_STATS_ENABLED"] == "0"
    assert environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"
    assert environment["RAY_ENABLE_AUTO_CONNECT"] == "0"
    with requests.Session() as session, pytest.raises(requests.exceptions.InvalidSchema):
        session.get_adapter(environment["RAY_USAGE_STATS_REPORT_URL"])


def test_an_ordinary_home_would_look_up_metadata(looks_up_metadata, tmp_path):
    assert looks_up_metadata(tmp_path)


def test_the_settings_hold_without_outside_help_and_are_undone(
    looks_up_metadata, tmp_path, monkeypatch
):
    for name in [name for name in os.environ if name.startswith("RAY_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path / "ordinary"))
    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", True)
    monkeypatch.setattr(auto_init_hook, "enable_auto_connect", True)
    before = dict(os.environ)
    with contextlib.ExitStack() as stack:
        for patch in loopback_patches(tmp_path):
            stack.enter_context(patch)
        assert_confined(os.environ, looks_up_metadata)
        assert not ray_constants.ENABLE_RAY_CLUSTER
        assert not auto_init_hook.enable_auto_connect
    assert dict(os.environ) == before
    assert ray_constants.ENABLE_RAY_CLUSTER


@pytest.mark.xdist_group("ray")
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_rays_processes_would_not_look_up_metadata(cluster, looks_up_metadata):
    # The dashboard process runs even without a dashboard, and it is the one that asks.
    processes = cluster.head_node.all_processes
    for name in ("dashboard", "gcs_server", "raylet"):
        entries = Path(f"/proc/{processes[name][0].process.pid}/environ").read_text().split("\0")
        environment = dict(entry.partition("=")[::2] for entry in entries)
        assert environment["HOME"] == environment["RAY_TMPDIR"]
        assert_confined(environment, looks_up_metadata)
    assert_confined(os.environ, looks_up_metadata)
    assert_confined(ray.get(ray.remote(lambda: dict(os.environ)).remote()), looks_up_metadata)
    assert {node["NodeManagerAddress"] for node in ray.nodes()} == {"127.0.0.1"}
    assert "TPU" not in ray.cluster_resources()
