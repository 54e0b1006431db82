"""A real Kubernetes API server on loopback, with no controller, scheduler or kubelet."""

import json
import secrets
import socket
import subprocess
from contextlib import ExitStack, contextmanager

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests import programs
from tests.waiting import eventually


@contextmanager
def api_server(folder):
    """Run one for the length of a block, which gets the path of an admin's kubeconfig."""
    clients, peers, port = _free_ports(3)
    token, key, kubeconfig = secrets.token_hex(16), folder / "accounts.key", folder / "kubeconfig"
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    key.write_bytes(
        ec.generate_private_key(ec.SECP256R1()).private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.TraditionalOpenSSL,
            serialization.NoEncryption(),
        )
    )
    server = {
        "server": f"https://127.0.0.1:{port}",
        "certificate-authority": str(folder / "apiserver.crt"),
    }
    config = {
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    kubeconfig.write_text(json.dumps(config))
    etcd = [
        programs.bin_dir("etcd") / "etcd",
        f"--data-dir={folder / 'etcd'}",
        f"--listen-client-urls=http://127.0.0.1:{clients}",
        f"--advertise-client-urls=http://127.0.0.1:{clients}",
        f"--listen-peer-urls=http://127.0.0.1:{peers}",
    ]
    apiserver = [
        programs.bin_dir("kubernetes-server") / "kube-apiserver",
        f"--etcd-servers=http://127.0.0.1:{clients}",
        *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", f"--secure-port={port}"),
        "--endpoint-reconciler-type=none",
        f"--cert-dir={folder}",
        f"--token-auth-file={folder / 'tokens.csv'}",
        "--authorization-mode=RBAC",
        "--service-account-issuer=test",
        *(f"--service-account-key-file={key}", f"--service-account-signing-key-file={key}"),
        "--service-cluster-ip-range=10.0.0.0/24",
        # No controller makes the default service account that this would demand of a pod.
        "--disable-admission-plugins=ServiceAccount",
    ]
    with ExitStack() as stack:
        log = stack.enter_context((folder / "kubernetes.log").open("w"))
        for command in (etcd, apiserver):
            process = stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log))
            stack.callback(process.kill)

        def ready():
            assert process.poll() is None, (folder / "kubernetes.log").read_text()[-2000:]
            return not kubectl(kubeconfig, "get", "--raw=/readyz").returncode

        eventually(ready, timeout=120)
        yield kubeconfig


def kubectl(kubeconfig, *arguments):
    """Run kubectl against that server, and return the completed process."""
    program = programs.bin_dir("kubernetes-client") / "kubectl"
    flags = [f"--kubeconfig={kubeconfig}", f"--cache-dir={kubeconfig.parent / 'cache'}"]
    return subprocess.run([program, *flags, *arguments], capture_output=True, text=True)


def _free_ports(count):
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in held]
