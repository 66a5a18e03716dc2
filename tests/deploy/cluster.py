"""A real control plane on loopback. It admits pods, but has no node to run them."""

import base64
import contextlib
import json
import secrets
import ssl
import urllib.request

from processes import CHART, eventually, fetch, free_ports, need, output_of, running, self_signed

GROUPS = {
    "deployments": "apis/apps/v1",
    "jobs": "apis/batch/v1",
    "networkpolicies": "apis/networking.k8s.io/v1",
    "poddisruptionbudgets": "apis/policy/v1",
    "horizontalpodautoscalers": "apis/autoscaling/v2",
    "servicemonitors": "apis/monitoring.coreos.com/v1",
    "prometheusrules": "apis/monitoring.coreos.com/v1",
}
CONTROLLERS = "deployment,replicaset,job,serviceaccount,disruption,horizontalpodautoscaling"


class Cluster(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.token = secrets.token_hex()
        self.env = {"KUBECONFIG": str(folder / "kubeconfig"), "HOME": str(folder)}

    def start(self):
        need("etcd", "helm", "kube-apiserver", "kube-controller-manager")
        store, peer, port = free_ports(3)
        self.url = f"https://127.0.0.1:{port}"
        self_signed(self.folder, "api")
        key, certificate = self.folder / "api.key", self.folder / "api.crt"
        self.tls = ssl.create_default_context(cafile=certificate)
        (self.folder / "tokens").write_text(f"{self.token},admin,1,system:masters\n")
        server = {"server": self.url, "certificate-authority": str(certificate)}
        config = {
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": self.token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        (self.folder / "kubeconfig").write_text(json.dumps(config))

        self.launch(
            "etcd",
            f"--data-dir={self.folder}/store",
            f"--listen-client-urls=http://127.0.0.1:{store}",
            f"--advertise-client-urls=http://127.0.0.1:{store}",
            f"--listen-peer-urls=http://127.0.0.1:{peer}",
        )
        log = self.launch(
            "kube-apiserver",
            f"--etcd-servers=http://127.0.0.1:{store}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            f"--secure-port={port}",
            f"--tls-cert-file={certificate}",
            f"--tls-private-key-file={key}",
            f"--token-auth-file={self.folder}/tokens",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
            f"--service-account-issuer={self.url}",
            "--authorization-mode=RBAC",
            "--service-cluster-ip-range=10.96.0.0/24",
            "--endpoint-reconciler-type=none",
        )
        eventually(lambda: self.call("readyz") == "ok", log.read_text)
        self.launch(
            "kube-controller-manager",
            f"--kubeconfig={self.folder}/kubeconfig",
            f"--controllers={CONTROLLERS}",
            "--horizontal-pod-autoscaler-sync-period=1s",
            "--leader-elect=false",
            "--secure-port=0",
        )

    def launch(self, program, *flags):
        log = self.folder / f"{program}.log"
        self.enter_context(running(log, program, *flags))
        return log

    def call(self, path, body=None, method=None):
        kind = "merge-patch+json" if method == "PATCH" else "json"
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": f"application/{kind}"}
        data = body and json.dumps(body).encode()
        request = urllib.request.Request(f"{self.url}/{path}", data, headers, method=method)
        return fetch(request, self.tls)


class Namespace:
    """Enforces Restricted Pod Security, and holds one release named blockscale."""

    def __init__(self, cluster):
        self.cluster = cluster
        self.name = f"test-{secrets.token_hex(4)}"
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        cluster.call("api/v1/namespaces", {"metadata": {"name": self.name, "labels": labels}})
        eventually(lambda: self.list("serviceaccounts"))

    def call(self, path, body=None, method=None):
        group = GROUPS.get(path.split("/")[0], "api/v1")
        return json.loads(self.cluster.call(f"{group}/namespaces/{self.name}/{path}", body, method))

    def list(self, kind):
        return self.call(kind)["items"]

    def install(self, **values):
        """Installs or upgrades, and returns Helm's notes."""
        return output_of(
            *("helm", "upgrade", "--install", "blockscale", CHART, "-n", self.name, "--values=-"),
            input=json.dumps(values),
            env=self.cluster.env,
        )

    def pods(self, component, count=1):
        def admitted():
            pods = [pod for pod in self.list("pods") if component_of(pod) == component]
            return len(pods) >= count and pods

        return eventually(admitted, lambda: [event["message"] for event in self.list("events")])

    def secret(self, name):
        data = self.call(f"secrets/{name}")["data"]
        return {key: base64.b64decode(value).decode() for key, value in data.items()}

    def add_secret(self, name, data):
        self.call("secrets", {"metadata": {"name": name}, "stringData": data})


def component_of(pod):
    return pod["metadata"]["labels"]["app.kubernetes.io/component"]


def selects(labels, thing):
    return labels.items() <= thing["metadata"]["labels"].items()
