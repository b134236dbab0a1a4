"""Close the one port that Ray Serve opens to the network whatever it is told."""

import ipaddress
from typing import Any

import ray
from ray._common.network_utils import build_address
from ray.serve._private import replica


def confine_replica_port() -> None:
    """Call this in a replica's constructor, after which Serve starts its internal gRPC server.

    Serve binds that server to every interface, and has no setting for it. On a Ray that lives on
    loopback, nothing outside has reason to reach it.
    """
    node = ray.util.get_node_ip_address()
    if not ipaddress.ip_address(node).is_loopback:
        return
    bind = replica.add_port_to_grpc_server

    def bind_to_node(server: Any, address: str) -> int:
        return bind(server, build_address(node, address.rpartition(":")[2]))

    replica.add_port_to_grpc_server = bind_to_node
