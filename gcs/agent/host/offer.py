"""Works out what a node offers, and where it takes tasks."""

import itertools
import socket
from contextlib import ExitStack, suppress

from gcs.agent.host import gpus, machine
from gcs.agent.host.gpus import Gpu
from gcs.agent.link.link import new_node_id
from gcs.agent.settings import NodeSettings
from gcs_common.model import labels, ray_names
from gcs_common.model.errors import FailedPrecondition, quote
from gcs_common.model.nodes import parse_node
from gcs_common.model.quantities import CPU, GPU, MEMORY, canonical_name
from gcs_common.model.text import normal
from gcs_common.transport.trust import Address, digest
from gcs_protos.v1.node_pb2 import NodeSpec


def describe_node(settings: NodeSettings, claims: ExitStack) -> tuple[NodeSpec, list[Gpu]]:
    """The node, and its GPUs in the order in which the daemon numbers them."""
    spec = NodeSpec(
        node_id=new_node_id(),
        name=settings.name.strip(),
        resources=settings.resources,
        labels=settings.labels,
        hostname=socket.gethostname(),
        instance_id=settings.instance_id,
        node_type=settings.node_type,
        fenced=True,
    )
    parse_node(spec)
    given = {canonical_name(name): amount for name, amount in settings.resources.items()}
    count = round(given[GPU]) if GPU in given else None
    if settings.instance_id and not settings.detect:
        devices = gpus.claim_or_declare(count or 0, claims)
    else:
        devices = gpus.claim(count, settings.detect, claims)
    if settings.detect:
        found = {CPU: machine.cpus(), MEMORY: machine.memory(), GPU: len(devices)}
        spec.resources.update({name: found[name] for name in found.keys() - given.keys()})
    # A node of mixed models gets no label, which would promise the wrong one to some bundles.
    models = {device.accelerator_type for device in devices} - {""}
    if settings.detect and len(models) == 1:
        spec.labels.setdefault(labels.ACCELERATOR_TYPE, models.pop())
    return spec, devices


def claim_name(spec: NodeSpec, cluster_id: str, claims: ExitStack) -> str:
    """The name that was given, or else the host's. No other agent of the cluster here has it."""
    numbered = (f"{spec.hostname}-{number}" for number in itertools.count(2))
    for name in [spec.name] if spec.name else itertools.chain([spec.hostname], numbered):
        if machine.lock(digest(f"{cluster_id}/{normal(name)}").hex(), claims):
            return name
    raise FailedPrecondition(f"name: another agent on this machine is called {quote(spec.name)}")


def add_implicit_resources(spec: NodeSpec, settings: NodeSettings, host: str) -> None:
    """Offer one of each resource by which Ray's programs choose a node, unless it was given."""
    if settings.detect or settings.instance_id:
        model = spec.labels.get(labels.ACCELERATOR_TYPE)
        spec.resources.setdefault(ray_names.NODE_PREFIX + host, 1)
        if model:
            spec.resources.setdefault(ray_names.MODEL_PREFIX + model, 1)


def as_others_see(daemon: Address, public_host: str) -> Address:
    """The daemon's address. A node on its machine must be within reach of its remote clients."""
    if public_host and daemon.is_loopback:
        public = daemon._replace(host=public_host)
        with suppress(FailedPrecondition):
            # Otherwise the loopback address is a tunnel to another machine.
            if _host_towards(public) == public_host:
                return public
    return daemon


def listen_address(settings: NodeSettings, daemon: Address) -> Address:
    """Where to listen: as set, or else on the interface that reaches the daemon."""
    if settings.listen is None:
        return Address(_host_towards(daemon), 0)
    return _parse(settings.listen, "listen", 0)


def advertised_address(settings: NodeSettings, bound: Address, daemon: Address) -> Address:
    """Where clients should send tasks."""
    if settings.advertise is not None:
        return _parse(settings.advertise, "advertise", bound.port)
    if bound.host in ("0.0.0.0", "::"):
        return bound._replace(host=_host_towards(daemon))
    return bound


def _parse(text: str, place: str, default_port: int) -> Address:
    address = Address.parse(text, place)
    has_port = text.strip().endswith(f":{address.port}")
    return Address(address.host, address.port if has_port else default_port)


def _host_towards(daemon: Address) -> str:
    if daemon.is_loopback:
        return "::1" if ":" in daemon.host else "127.0.0.1"
    try:
        family, kind, _, _, peer = socket.getaddrinfo(*daemon[:2], type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(peer)  # Picks a route, and sends nothing.
            return str(probe.getsockname()[0])
    except OSError as error:
        raise FailedPrecondition(f"no interface reaches {daemon} ({error}); use --listen") from None
