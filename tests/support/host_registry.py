"""Debian's docker-registry, on the test host's loopback."""

import base64
from contextlib import contextmanager

from tests.support.images import oci_archive

ADDRESS = "127.0.0.1:5055"
_FOLDER = "/run/test-registry"
_START = f"""
set -e
mkdir -p {_FOLDER}
cd {_FOLDER}
cat >config.yml <<END
version: 0.1
storage: {{filesystem: {{rootdirectory: {_FOLDER}/data}}}}
http: {{addr: "{ADDRESS}"}}
END
docker-registry serve config.yml >log 2>&1 </dev/null &
echo $!
until grep -qs 'listening on' log; do kill -0 $!; sleep 0.2; done
"""
_PUSH = f"""
base64 -d >{_FOLDER}/image.tar &&
skopeo copy --quiet --dest-tls-verify=false oci-archive:{_FOLDER}/image.tar docker://{ADDRESS}/
""".strip()


@contextmanager
def host_registry(testhost):
    """Gives a function that pushes an image, and returns its full name."""

    def push(name, image):
        testhost.run(_PUSH + name, stdin=base64.b64encode(oci_archive(image=image)).decode())
        return f"{ADDRESS}/{name}"

    pid = int(testhost.run(_START))
    try:
        yield push
    finally:
        testhost.run(f"kill {pid}; rm -r {_FOLDER}")
