"""The two calls that the pod makes to Kubernetes, as its service account."""

import http.client
import json
import os
import ssl
from contextlib import closing
from pathlib import Path
from typing import Any

from sandboxd.errors import HostError

_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_TIMEOUT = 30


class Kube:
    def __init__(self, account: Path = _ACCOUNT) -> None:
        self._account = account
        try:
            self._host = os.environ["KUBERNETES_SERVICE_HOST"]
            self._port = int(os.environ["KUBERNETES_SERVICE_PORT"])
            self._tls = ssl.create_default_context(cafile=account / "ca.crt")
            self.namespace = (account / "namespace").read_text().strip()
        except (KeyError, OSError, ValueError):
            raise HostError("this is not a pod with a service account", "install the Helm chart") from None

    def get(self, path: str) -> Any:
        return self._call("GET", path, None)

    def patch(self, path: str, change: object) -> Any:
        return self._call("PATCH", path, json.dumps(change))

    def _call(self, method: str, path: str, body: str | None) -> Any:
        connection = http.client.HTTPSConnection(self._host, self._port, timeout=_TIMEOUT, context=self._tls)
        try:
            headers = {
                # The kubelet renews the token, so read it each time.
                "Authorization": f"Bearer {(self._account / 'token').read_text().strip()}",
                "Content-Type": "application/strategic-merge-patch+json",
            }
            with closing(connection):
                connection.request(method, path, body, headers)
                response = connection.getresponse()
                answer = json.loads(response.read())
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise HostError(f"cannot reach Kubernetes at {self._host}: {error}") from None
        if response.status != http.HTTPStatus.OK:
            raise HostError(f"Kubernetes refused {method} {path}: {answer.get('message')}")
        return answer
