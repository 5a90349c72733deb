"""The daemon's configuration: its keys, and how files become them."""

from sandboxd.config.files import DEFAULT_PATH, load_config
from sandboxd.config.parse import parse_config
from sandboxd.config.schema import Config

__all__ = ["DEFAULT_PATH", "Config", "load_config", "parse_config"]
