"""A stand-in for the kubelet, which runs the command of each pod that is bound to its node."""

import base64
import json
import subprocess
import threading

from kubernetes import client, config


class Kubernetes:
    """Plain requests to the core API."""

    def __init__(self, kubeconfig):
        self._api = config.new_client_from_config(str(kubeconfig))

    def __call__(self, method, path, body=None):
        content = "merge-patch+json" if method == "PATCH" else "json"
        request = self._api.param_serialize(
            method,
            f"/api/v1/{path}",
            header_params={"Content-Type": f"application/{content}"},
            body=body,
            auth_settings=["BearerToken"],
        )
        response = self._api.call_api(*request, _request_timeout=60)
        if response.status >= 300:
            raise client.ApiException(response.status, response.read())
        return json.loads(response.read())


class Kubelet:
    """Adds a node with some GPUs, and looks after its pods until it is closed."""

    def __init__(self, api, name, gpus):
        self._api, self._name, self._processes = api, name, {}
        self._signalled, self._closed = set(), threading.Event()
        room = {"cpu": "64", "memory": "64Gi", "pods": "100", "nvidia.com/gpu": str(gpus)}
        node = {"metadata": {"name": name, "labels": {"pool": name}}}
        api("POST", "nodes", {**node, "status": {"capacity": room, "allocatable": room}})
        api("PATCH", f"nodes/{name}", {"spec": {"taints": None}})
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def close(self):
        self._closed.set()
        self._thread.join()
        for process in self._processes.values():
            process.kill()
            process.wait()

    def _run(self):
        while not self._closed.wait(0.2):
            for pod in self._api("GET", f"pods?fieldSelector=spec.nodeName={self._name}")["items"]:
                self._sync(pod)

    def _sync(self, pod):
        metadata = pod["metadata"]
        path = f"namespaces/{metadata['namespace']}/pods/{metadata['name']}"
        if path not in self._processes:
            self._processes[path] = self._start(pod)
            self._api("PATCH", f"{path}/status", {"status": {"phase": "Running"}})
        process, deleted = self._processes[path], "deletionTimestamp" in metadata
        if process.poll() is None:
            if deleted and path not in self._signalled:
                self._signalled.add(path)
                process.terminate()
        elif deleted:
            self._api("DELETE", path, {"gracePeriodSeconds": 0})
        elif pod["status"]["phase"] == "Running":
            phase = "Failed" if process.returncode else "Succeeded"
            self._api("PATCH", f"{path}/status", {"status": {"phase": phase}})

    def _start(self, pod):
        container, env = pod["spec"]["containers"][0], {}
        for variable in container["env"]:
            if reference := variable.get("valueFrom", {}).get("secretKeyRef"):
                path = f"namespaces/{pod['metadata']['namespace']}/secrets/{reference['name']}"
                encoded = self._api("GET", path)["data"][reference["key"]]
                variable["value"] = base64.b64decode(encoded).decode()
            env[variable["name"]] = variable["value"]
        command = [word.replace("$$", "$") for word in container["command"] + container["args"]]
        return subprocess.Popen(command, env=env)
