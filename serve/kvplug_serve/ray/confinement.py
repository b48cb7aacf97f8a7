"""Confining a local Ray to loopback. All use of Ray's private modules is here, since it has no settings for this."""

import os
import secrets
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from kvplug.errors import KvplugError, require

# Before raising it, run tests/serving with only a loopback interface, under `strace -f -e trace=connect,bind`.
RAY_VERSION = "2.61.0"
ENVIRONMENT = {
    # Despite its name, this is what makes Ray use the loopback address, on Linux too.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "ORT_DISABLE_TELEMETRY": "1",
    # Under `uv run`, each replica would install the project again.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    # Ray's ports run code for whoever reaches them, which would be every user of the machine.
    "RAY_AUTH_MODE": "token",
    # Each of these would open more ports, on every interface.
    "RAY_SERVE_ENABLE_HA_PROXY": "0",
    "RAY_SERVE_ENABLE_DIRECT_INGRESS": "0",
}
# Ray would describe a TPU by asking the cloud's metadata service.
RESOURCES = {"TPU": 0.0}
# That agent serves logs, metrics and job submission. The raylet insists on a process, and `cat` ends when it does.
NO_DASHBOARD_AGENT = [
    "--dashboard_agent_command=sh -c cat",
    "--dashboard_agent_listen_port=-1",
    "--metrics_agent_port=-1",
    "--metrics_export_port=-1",
]


@contextmanager
def confined() -> Iterator[None]:
    """Confine Ray. This must enclose both its first import, which reads the environment, and `ray.init`."""
    os.environ.update(ENVIRONMENT, RAY_AUTH_TOKEN=secrets.token_hex(32))
    package = f"'ray[serve]=={RAY_VERSION}'"
    if (found := require("ray", "Serving", "serve", package).__version__) != RAY_VERSION:
        raise KvplugError(f"Ray is {found}, which is not known to keep to this machine. Run: pip install {package}")
    require("ray.serve", "Serving", "serve", package)
    from ray._private import node, ray_constants

    if ray_constants.ENABLE_RAY_CLUSTER:
        raise KvplugError("Ray was imported before kvplug could confine it to this machine.")
    with (
        # It starts even with the dashboard and usage statistics off, and asks the metadata service where it runs.
        patch.object(node.Node, "start_api_server"),
        patch.object(node.Node, "start_monitor"),  # the autoscaler
        patch.object(node.Node, "start_log_monitor"),
        _lean_raylet(),
    ):
        yield


@contextmanager
def _lean_raylet() -> Iterator[None]:
    """Start the raylet without a dashboard agent, and with its agents' ports given.

    It then does not wait for the agents to start, which has a fixed deadline that a busy machine misses.
    """
    from ray._private import services

    start = services.start_ray_process
    host = services.get_node_ip_address()
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as reserved:
        # Bound but not listening, it keeps the port for the agent that sets up the replicas' environments.
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind((host, 0))
        port = reserved.getsockname()[1]

        def start_process(command: list[str], kind: str, **options: Any) -> Any:
            if kind == "raylet":
                (agent,) = (flag for flag in command if flag.startswith("--runtime_env_agent_command="))
                # Of a repeated flag, the last counts.
                command = [
                    *command,
                    f"{agent} --runtime-env-agent-port={port}",
                    f"--runtime_env_agent_port={port}",
                    *NO_DASHBOARD_AGENT,
                ]
            return start(command, kind, **options)

        with patch.object(services, "start_ray_process", start_process):
            yield


def confine_replica() -> None:
    """On a loopback node, keep to loopback the port that Serve opens on every interface after a replica starts."""
    import ray
    from ray._common import network_utils, tls_utils

    if network_utils.is_localhost(host := ray.util.get_node_ip_address()):
        address = network_utils.build_address(host, 0)
        patch(
            "ray.serve._private.replica.add_port_to_grpc_server",
            lambda server, _: tls_utils.add_port_to_grpc_server(server, address),
        ).start()
