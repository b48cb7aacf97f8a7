"""Keeping a local Ray to this machine. All that reaches into Ray's private modules is here, and fails if they move."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

from kvplug.errors import KvplugError

ENVIRONMENT = {
    # Despite its name, this is what makes Ray use the loopback address, on Linux too.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    # Ray's ports run code for whoever reaches them, which would be every user of the machine.
    "RAY_AUTH_MODE": "token",
    # Each of these would open more ports, on every interface.
    "RAY_SERVE_ENABLE_HA_PROXY": "0",
    "RAY_SERVE_ENABLE_DIRECT_INGRESS": "0",
}
# Ray would describe a TPU by asking the cloud's metadata service.
RESOURCES = {"TPU": 0.0}


def set_environment() -> None:
    """Ray reads it when it is imported, and its processes inherit it."""
    os.environ.update(ENVIRONMENT, RAY_AUTH_TOKEN=secrets.token_hex(32))


@contextmanager
def without_extra_services() -> Iterator[None]:
    """Around `ray.init`, which has no switch for these."""
    from ray._private import node, ray_constants, utils

    if ray_constants.ENABLE_RAY_CLUSTER:
        raise KvplugError("Ray was imported before kvplug could confine it to this machine.")
    with (
        # It starts even with the dashboard and usage statistics off, and asks the metadata service where it runs.
        patch.object(node.Node, "start_api_server"),
        patch.object(node.Node, "start_monitor"),  # the autoscaler
        patch.object(node.Node, "start_log_monitor"),
        # The agent of a minimal install has no servers for logs and job submission.
        patch.object(utils, "get_dashboard_dependency_error", return_value=ImportError()),
    ):
        yield


def confine_replica() -> None:
    """After a replica's constructor, Serve opens a port on every interface, even if the node has only loopback."""
    import ray
    from ray._common import network_utils, tls_utils

    if network_utils.is_localhost(host := ray.util.get_node_ip_address()):
        address = network_utils.build_address(host, 0)
        patch(
            "ray.serve._private.replica.add_port_to_grpc_server",
            lambda server, _: tls_utils.add_port_to_grpc_server(server, address),
        ).start()
