"""Helm, and the chart."""

import json
import subprocess

import yaml

from tests.support.local import CHECKOUT
from tools.devtools import conda

CHART = CHECKOUT / "packaging/helm/sandboxd"


def helm(*arguments, values=None, env=None):
    """`values` is a table, or YAML."""
    argv = [conda.program("helm"), *arguments, *(["--values", "-"] if values else [])]
    text = values if isinstance(values, str) else json.dumps(values)
    done = subprocess.run(argv, input=text, capture_output=True, text=True, env=env)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def render(values=None):
    """The manifests of a release named sandboxd, by kind and name."""
    text = helm("template", "sandboxd", CHART, "--namespace", "rl", values=values)
    return {(each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(text) if each}
