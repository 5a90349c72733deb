from contextlib import closing

from sandboxd.trace.kernel_stats import CgroupFiles


def test_throttling_is_read_only_while_there_is_a_quota_and_once_after(tmp_path):
    def put(quota, seconds):
        (tmp_path / "cpu.max").write_text(f"{quota} 100000\n")
        (tmp_path / "cpu.stat").write_text(f"usage_usec 1\nthrottled_usec {seconds}000000\n")

    put("max", 0)
    with closing(CgroupFiles(tmp_path)) as files:
        for quota, seconds, seen in (("max", 1, 1), ("max", 2, 1), (500, 3, 3), ("max", 4, 4), ("max", 5, 4)):
            put(quota, seconds)
            assert files.throttled() == seen
