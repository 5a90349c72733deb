"""slime's calls, as its source makes them. It is not on PyPI."""

import pytest
from e2b import AsyncSandbox

from tests.support.fronts import point_clients_at

pytestmark = [pytest.mark.long, pytest.mark.parametrize("daemon", ["bubblewrap"], indirect=True)]


async def test_an_image_named_in_metadata(image, start_daemon, monkeypatch):
    point_clients_at(start_daemon(f'images.registries = ["{image.partition("/")[0]}"]'), monkeypatch)
    async with await AsyncSandbox.create(
        timeout=3600, metadata={"lab/image": image, "lab/size": "md"}
    ) as box:
        await box.files.write("/tmp/d/x", "text", user="root", use_octet_stream=True)
        assert (
            await box.commands.run("readlink /bin/ls; cat /tmp/d/x", user="root")
        ).stdout == "busybox\ntext"
        await box.files.rename("/tmp/d/x", "/tmp/d/y")
        assert [(it.name, it.size) for it in await box.files.list("/tmp/d")] == [("y", 4)]
