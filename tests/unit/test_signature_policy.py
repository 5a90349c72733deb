from sandboxd.templates import oci


def test_only_a_host_with_no_policy_goes_without_one(tmp_path, monkeypatch):
    system, own = tmp_path / "policy.json", tmp_path / ".config/containers/policy.json"
    monkeypatch.setattr(oci, "_SYSTEM_POLICY", str(system))
    assert oci._policy(str(tmp_path)) == ["--insecure-policy"]
    own.parent.mkdir(parents=True)
    for file in (system, own):
        file.touch()
        assert oci._policy(str(tmp_path)) == []
        file.unlink()
