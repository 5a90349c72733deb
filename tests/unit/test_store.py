import asyncio
import hashlib

from sandboxd.templates.store import Store


async def test_templates_that_share_new_root_files_may_read_them_at_once(tmp_path):
    store, root = Store(tmp_path), tmp_path / "root.tar"
    for data in (b"one", b"other", b"a third"):
        root.write_bytes(data)
        digests = await asyncio.gather(*(store.root_digest(str(root)) for _ in range(8)))
        assert set(digests) == {f"sha256:{hashlib.sha256(data).hexdigest()}"}
