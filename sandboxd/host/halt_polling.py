"""KVM's host-wide halt polling."""

from pathlib import Path

from sandboxd.errors import ConfigError

PARAMETER = Path("/sys/module/kvm/parameters/halt_poll_ns")


def set_halt_polling(nanoseconds: int | None, runtime_dir: Path) -> None:
    """None puts the host's own value back. That value is kept in a file, so that it survives a crash."""
    saved = runtime_dir / "halt_poll_ns"
    try:
        if nanoseconds is not None:
            if _saved_value(saved) is None:
                saved.write_text(PARAMETER.read_text())
            PARAMETER.write_text(str(nanoseconds))
        elif saved.exists():
            if own := _saved_value(saved):
                PARAMETER.write_text(own)
            saved.unlink()
    except OSError as error:
        raise ConfigError(
            f"cannot set host.halt_poll_ns: {error}", "load the kvm module, or unset it"
        ) from None


def _saved_value(saved: Path) -> str | None:
    """None if the file is missing or damaged."""
    text = saved.read_bytes().strip() if saved.exists() else b""
    return text.decode() if text.isdigit() else None
