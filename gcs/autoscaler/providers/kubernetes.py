"""Nodes as pods, each running one agent."""

import json
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import reduce
from http import HTTPStatus
from typing import Any, Self

from kubernetes import client, config
from pydantic import Field, model_validator
from urllib3.exceptions import HTTPError

from gcs.autoscaler.providers import Instance, Launch, Options, OutOfStock, Provider, State
from gcs.autoscaler.providers.paths import ShellPath
from gcs.config.model import FieldError, Model, Seconds, Text, Verbatim
from gcs_common.model.errors import FailedPrecondition, GcsError, Unavailable
from gcs_common.model.quantities import CPU, GPU, MEMORY, canonical_name

OWNER = "gcs-placement/autoscaler"
NODE_TYPE = "gcs-placement/node-type"

_PAGE = 500
_TIMEOUT = 30.0
_GRACE_SECONDS = 75
_EXIT_SECONDS = 15
"""The part of a deleted pod's grace period that is left for its agent to end, after the drain."""
_SHARED_MEMORY = {"name": "gcs-shm", "mountPath": "/dev/shm"}
_RESOURCES = {CPU: "cpu", MEMORY: "memory", GPU: "nvidia.com/gpu"}

_Object = dict[str, Any]

# The parts of a pod that this module reads or extends. Kubernetes checks all the others.
_MAPPING, _LIST, _LIST_OF_MAPPINGS = "a mapping", "a list", "a list of mappings"
_SHAPES = {
    "pod.spec": _MAPPING,
    "pod.spec.containers": _LIST_OF_MAPPINGS,
    "pod.spec.volumes": _LIST_OF_MAPPINGS,
    "container.args": _LIST,
    "container.env": _LIST_OF_MAPPINGS,
    "container.resources": _MAPPING,
    "container.resources.limits": _MAPPING,
    "container.volumeMounts": _LIST_OF_MAPPINGS,
}


class PodOptions(Model):
    """Additions to a pod. Mappings merge, lists are appended, and a null removes a key."""

    pod: Verbatim = Field(default_factory=dict)
    """Part of a Pod, such as `spec: {nodeSelector: ...}`."""
    container: Verbatim = Field(default_factory=dict)
    """Part of the agent's Container, such as `volumeMounts`."""

    @model_validator(mode="after")
    def _check_shapes(self) -> Self:
        for path, shape in _SHAPES.items():
            keys = path.split(".")
            value: Any = {"pod": self.pod, "container": self.container}
            for key in keys:
                value = (value or {}).get(key)
            if value is not None and not _has_shape(value, shape):
                raise FieldError(f"must be {shape}, as in a Pod's manifest", *keys)
        return self


class KubernetesOptions(Options, PodOptions):
    """The `provider` section."""

    image: str
    """It must have this package installed, and whatever the work imports."""
    command: list[Text] = Field(default_factory=lambda: ["gcs"])
    """How to run `gcs` in the image."""
    namespace: Text = "default"
    kubeconfig: ShellPath | None = None
    """Default: the pod's own service account, or outside a pod what kubectl would use."""
    context: Text | None = None
    unschedulable_timeout: Seconds = 120
    """How long a pod may find no room before its type is out of stock."""


class _Refusal(GcsError):
    """The API server's answer, when it is no."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"Kubernetes answered {status}: {message}")
        self.status = status


class KubernetesProvider(Provider):
    """A pod's name is its instance id, and its labels say whose it is."""

    options = KubernetesOptions
    type_options = PodOptions

    def __init__(self, options: KubernetesOptions, owner: str) -> None:
        super().__init__(options, owner)
        self._options = options
        self._api = _connect(options)
        self._unschedulable_since: dict[str, float] = {}

    def instances(self) -> list[Instance]:
        now, before = time.monotonic(), self._unschedulable_since
        # If the listing expires, this raises, and the next round lists from the start.
        pods = list(self._pods())
        self._unschedulable_since = {
            (name := pod["metadata"]["name"]): before.get(name, now)
            for pod in pods
            if _unschedulable(pod) is not None
        }
        return [self._inspect(pod, now) for pod in pods]

    def launch(self, launch: Launch, count: int) -> None:
        self._store_token(launch.token)
        for _ in range(count):
            try:
                self._call("POST", "pods", self._pod(launch))
            except _Refusal as refusal:
                # A missing permission is 403 too, and only the message tells them apart.
                if refusal.status == HTTPStatus.FORBIDDEN and "exceeded quota" in str(refusal):
                    raise OutOfStock(str(refusal).partition("is forbidden: ")[2]) from None
                raise

    def terminate(self, instance_id: str) -> None:
        try:
            self._call("DELETE", f"pods/{instance_id}")
        except _Refusal as refusal:
            if refusal.status != HTTPStatus.NOT_FOUND:
                raise

    def _pods(self) -> Iterator[_Object]:
        query: _Object = {"labelSelector": f"{OWNER}={self.owner}", "limit": _PAGE}
        while True:
            page = self._call("GET", "pods", **query)
            yield from page["items"]
            if not (token := page["metadata"].get("continue")):
                return
            query["continue"] = token

    def _inspect(self, pod: _Object, now: float) -> Instance:
        metadata, status = pod["metadata"], pod["status"]
        name, state, detail = metadata["name"], State.UP, _trouble(status)
        if "deletionTimestamp" in metadata:
            state = State.STOPPING
        elif status.get("phase") in ("Succeeded", "Failed"):
            state = State.FAILED
        elif (why := _unschedulable(pod)) is not None:
            detail = f"its pod is unschedulable: {why}"
            if now - self._unschedulable_since[name] >= self._options.unschedulable_timeout:
                state = State.OUT_OF_STOCK
        return Instance(name, metadata["labels"].get(NODE_TYPE, ""), state, detail)

    def _store_token(self, token: str) -> None:
        metadata = {"name": self.owner, "labels": {OWNER: self.owner}}
        secret = {"metadata": metadata, "stringData": {"token": token}}
        try:
            self._call("POST", "secrets", secret)
        except _Refusal as refusal:
            if refusal.status != HTTPStatus.CONFLICT:
                raise
            self._call("PUT", f"secrets/{self.owner}", secret)

    def _pod(self, launch: Launch) -> _Object:
        name, layers = self.new_id(), (self._options, launch.options)
        amounts = {
            _RESOURCES[known]: f"{amount:.3f}".rstrip("0").rstrip(".")
            for resource, amount in launch.resources.items()
            if (known := canonical_name(resource)) in _RESOURCES and amount
        }
        token = {"secretKeyRef": {"name": self.owner, "key": "token"}}
        container = {
            "name": "agent",
            "image": self._options.image,
            "command": self._options.command,
            # The kubelet would expand $(NAME).
            "args": [argument.replace("$", "$$") for argument in launch.arguments(name)],
            "env": [{"name": "GCS_TOKEN", "valueFrom": token}],
            "resources": {"requests": amounts, "limits": amounts},
        }
        spec = {
            "containers": [reduce(_merged, [layer.container for layer in layers], container)],
            "restartPolicy": "Never",
            # Users' work runs in the pod, and must not inherit access to Kubernetes.
            "automountServiceAccountToken": False,
            # A Service named gcs would set GCS_* variables.
            "enableServiceLinks": False,
            "terminationGracePeriodSeconds": _GRACE_SECONDS,
        }
        identity = {"name": name, "labels": {OWNER: self.owner, NODE_TYPE: launch.node_type}}
        parts = [*(layer.pod for layer in layers), {"metadata": identity}]
        pod: _Object = reduce(_merged, parts, {"spec": spec})
        _equip(pod["spec"])
        return pod

    def _call(self, method: str, path: str, body: _Object | None = None, **query: object) -> Any:
        """Make a request in plain JSON. The client's models would drop a template's typos."""
        request = self._api.param_serialize(
            method,
            f"/api/v1/namespaces/{{namespace}}/{path}",
            path_params={"namespace": self._options.namespace},
            query_params=query | ({"fieldValidation": "Strict"} if body else {}),
            header_params={"Accept": "application/json", "Content-Type": "application/json"},
            body=body,
            auth_settings=["BearerToken"],
        )
        try:
            response = self._api.call_api(*request, _request_timeout=_TIMEOUT)
            content = response.read()
        except (HTTPError, client.ApiException) as error:
            raise Unavailable(f"cannot reach Kubernetes: {error}") from None
        if response.status < HTTPStatus.MULTIPLE_CHOICES:
            return json.loads(content)
        message = response.reason
        with suppress(ValueError, KeyError):  # A proxy's answer is no Status object.
            message = json.loads(content)["message"]
        raise _Refusal(response.status, message)


def _connect(options: KubernetesOptions) -> Any:
    settings = client.Configuration()
    loaders: Any = config  # Its functions have no annotations.
    try:
        if options.kubeconfig or options.context or "KUBERNETES_SERVICE_HOST" not in os.environ:
            file = options.kubeconfig and str(options.kubeconfig)
            loaders.load_kube_config(file, options.context, settings, persist_config=False)
        else:
            loaders.load_incluster_config(settings)
    except Exception as error:  # The loader trusts the file, so a damaged one raises anything.
        source = options.kubeconfig or "the default kubeconfig"
        raise FailedPrecondition(f"cannot use {source}: {error}") from None
    return client.ApiClient(settings)


def _has_shape(value: object, shape: str) -> bool:
    if shape == _LIST_OF_MAPPINGS:
        return isinstance(value, list) and all(isinstance(item, dict) for item in value)
    return isinstance(value, list if shape == _LIST else dict)


def _equip(spec: _Object) -> None:
    """Add to a pod what training needs, wherever the user's additions have not seen to it."""
    agent = spec["containers"][0]
    # NCCL and data loaders need more than a container's 64 MB. This may fill the pod's memory.
    mounts = agent.get("volumeMounts", [])
    if not any(mount.get("mountPath", "").rstrip("/") == "/dev/shm" for mount in mounts):
        volume = {"name": _SHARED_MEMORY["name"], "emptyDir": {"medium": "Memory"}}
        agent["volumeMounts"] = [*mounts, _SHARED_MEMORY]
        spec["volumes"] = [*spec.get("volumes", []), volume]
    # A CUDA image asks for all of the host's GPUs, which belong to other pods.
    env, limits = agent.get("env", []), agent.get("resources", {}).get("limits", {})
    has_gpus = spec.get("resourceClaims") or any(key.startswith("nvidia.com/") for key in limits)
    if not has_gpus and not any(entry.get("name") == "NVIDIA_VISIBLE_DEVICES" for entry in env):
        agent["env"] = [*env, {"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}]
    # The pod's pause process is then process 1, and reaps orphans whatever the image has.
    if not spec.get("hostPID"):
        spec.setdefault("shareProcessNamespace", True)
    grace, arguments = spec.get("terminationGracePeriodSeconds", 30), agent.get("args", [])
    if isinstance(grace, int) and not any("--drain-deadline" in str(word) for word in arguments):
        agent["args"] = [*arguments, f"--drain-deadline={max(grace - _EXIT_SECONDS, grace // 2)}"]


def _merged(base: Any, addition: Any) -> Any:
    if isinstance(base, dict) and isinstance(addition, dict):
        both = base | {key: _merged(base.get(key), value) for key, value in addition.items()}
        return {key: value for key, value in both.items() if value is not None}
    if isinstance(base, list) and isinstance(addition, list):
        return base + addition
    return addition


def _unschedulable(pod: _Object) -> str | None:
    """The scheduler's reason, if it has tried the pod in vain. A gated pod has not been tried."""
    for condition in pod["status"].get("conditions", ()):
        facts = condition["type"], condition["status"], condition.get("reason")
        if facts == ("PodScheduled", "False", "Unschedulable"):
            return str(condition.get("message", ""))
    return None


def _trouble(status: _Object) -> str:
    """Why a pod is not running, such as `ImagePullBackOff`."""
    states = [s for c in status.get("containerStatuses", ()) for s in c.get("state", {}).values()]
    causes = [state for state in (status, *states) if "reason" in state]
    return "; ".join(f"{c['reason']} {c.get('message', '')}".strip() for c in causes)
