"""What a version offers to programs and what it demands of them, as sentences that can be compared.

A later version must make every offer of the release, and no new demand for anything that the release had.
Run as a script, this describes the sandboxd that it imports. Its stdin lists the names to describe.
"""

import ast
import dataclasses
import inspect
import json
import pkgutil
import re
import sys
import tomllib
import typing
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import click
import msgspec

# Inspect is not in this environment, so this module can only be read.
_NOT_IMPORTABLE = "sandboxd.inspect_provider"
_PROTOCOLS = ("__enter__", "__exit__", "__aenter__", "__aexit__", "__await__", "__iter__", "__getitem__")


@dataclasses.dataclass
class Surface:
    """Both are keyed by their subject, such as a function, a command or a route."""

    offers: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    demands: dict[str, list[str]] = dataclasses.field(default_factory=dict)

    def offer(self, subject, *sentences):
        self.offers.setdefault(subject, []).extend(sentences)

    def demand(self, subject, *sentences):
        self.demands.setdefault(subject, []).extend(sentences)

    def breaks_in(self, later):
        breaks = []
        for subject, offers in self.offers.items():
            if subject not in later.offers:
                breaks.append(f"{subject} is gone")
                continue
            lost = set(offers) - set(later.offers[subject])
            added = set(later.demands.get(subject, ())) - set(self.demands.get(subject, ()))
            breaks += [f"{subject} no longer {sentence}" for sentence in sorted(lost)]
            breaks += [f"{subject} now {sentence}" for sentence in sorted(added)]
        return breaks

    def add_value(self, subject, value):
        self.offer(subject)
        if inspect.isclass(value):
            self._add_class(subject, value)
        elif typing.get_origin(value):
            self.offer(subject, *(f"admits {kind}" for kind in _kinds(msgspec.inspect.type_info(value))))
        elif callable(value):
            self._add_call(subject, value)
        elif not subject.endswith("__version__"):
            self.offer(subject, f"is {value!r}")

    def _add_class(self, subject, kind):
        bases = (base for base in kind.__mro__[1:] if issubclass(base, BaseException) or base is list)
        self.offer(subject, *(f"is a {base.__name__}" for base in bases))
        if issubclass(kind, msgspec.Struct):
            # Clients decode every model but the requests, and fail on a value that they do not know.
            self.add_fields(subject, kind, closed=not kind.__name__.endswith("Request"))
        if not typing.is_typeddict(kind):
            with suppress(ValueError):  # a constructor in C may have no signature
                self._add_call(subject, kind)
        for name in dir(kind):
            if name.startswith("_") and name not in _PROTOCOLS:
                continue
            self.offer(subject, f"has {name}")
            member = inspect.getattr_static(kind, name)
            if isinstance(member, str | int):
                self.offer(subject, f"has {name} = {member!r}")
            elif callable(method := getattr(kind, name, None)) and not name.startswith("_"):
                with suppress(ValueError):
                    self._add_call(f"{subject}.{name}", method)

    def add_fields(self, subject, struct, *, closed):
        for field in msgspec.inspect.type_info(struct).fields:
            name, kinds = field.encode_name, _kinds(field.type)
            sentences = [f"may hold {kind}" for kind in kinds]
            self.offer(f"{subject}.{name}", *sentences)
            if closed:
                self.demand(f"{subject}.{name}", *sentences)
            if field.required:
                self.demand(subject, f"requires the field {name}")
            else:
                default = field.default_factory() if callable(field.default_factory) else field.default
                self.offer(f"{subject}.{name}", f"defaults to {_shown(default)}")

    def _add_call(self, subject, function):
        self.offer(subject, "can be called")
        for position, parameter in enumerate(inspect.signature(function).parameters.values()):
            name, kind = parameter.name, parameter.kind
            if kind is parameter.VAR_POSITIONAL:
                self.offer(subject, "takes any number of arguments")
            elif kind is parameter.VAR_KEYWORD:
                self._add_options(subject, function, parameter)
            else:
                if kind is not parameter.KEYWORD_ONLY:
                    self.offer(subject, f"takes {name} at position {position}")
                if kind is not parameter.POSITIONAL_ONLY:
                    self.offer(subject, f"takes {name}=")
                if parameter.default is parameter.empty:
                    self.demand(subject, f"requires {name}")
                else:
                    self.offer(subject, f"has the default {name}={_shown(parameter.default)}")

    def _add_options(self, subject, function, parameter):
        """Those of `**options: Unpack[SomeTypedDict]`."""
        hint = parameter.annotation
        if isinstance(hint, str):
            hint = typing.get_type_hints(function)[parameter.name]
        if typing.get_origin(hint) is typing.Unpack:
            (options,) = typing.get_args(hint)
            self.offer(subject, *(f"takes {name}=" for name in options.__annotations__))
            self.demand(subject, *(f"requires {name}" for name in options.__required_keys__))

    def add_command(self, subject, command):
        context = click.Context(command)
        self.offer(subject)
        arguments = [it for it in command.params if isinstance(it, click.Argument)]
        for parameter in command.params:
            is_argument = parameter in arguments
            names = [f"argument {arguments.index(parameter) + 1}"] if is_argument else parameter.opts
            for name in (*names, *parameter.secondary_opts):
                is_flag = not is_argument and parameter.is_flag
                self.offer(subject, f"takes {name} {'as a flag' if is_flag else 'with a value'}")
                if parameter.multiple or parameter.nargs == -1:
                    self.offer(subject, f"takes {name} many times")
                if isinstance(parameter.type, click.Choice):
                    self.offer(subject, *(f"takes {name} {choice}" for choice in parameter.type.choices))
            if parameter.required:
                self.demand(subject, f"requires {max(names, key=len)}")
        if isinstance(command, click.Group):
            for name in command.list_commands(context):
                self.add_command(f"{subject} {name}", command.get_command(context, name))

    def add_openapi(self, document):
        def fields(schema, prefix=""):
            """Dotted names, each with whether it is required. No model holds itself."""
            if "$ref" in schema:
                schema = document["components"]["schemas"][schema["$ref"].rpartition("/")[2]]
            for part in (*schema.get("anyOf", ()), schema.get("items"), schema.get("additionalProperties")):
                if isinstance(part, dict):
                    yield from fields(part, prefix)
            for name, part in schema.get("properties", {}).items():
                yield prefix + name, name in schema.get("required", ())
                yield from fields(part, f"{prefix}{name}.")

        for path, operations in document["paths"].items():
            for method, operation in operations.items():
                subject = f"{method.upper()} {re.sub('{[^}]*}', '{}', path)}"
                query = [it for it in operation["parameters"] if it["in"] == "query"]
                inputs = [(f"?{it['name']}", it["required"]) for it in query]
                for media, content in operation.get("requestBody", {}).get("content", {}).items():
                    inputs += [(media, False), *fields(content["schema"])]
                self.offer(subject, *(f"takes {name}" for name, _ in inputs))
                for name, required in inputs:
                    # What a new, optional object requires is no demand on those who leave it out.
                    holder = name.rpartition(".")[0]
                    self.offer(f"{subject} {name}")
                    if required:
                        self.demand(f"{subject} {holder}".strip(), f"requires {name}")
                if operation["security"]:
                    self.demand(subject, "requires a token")
                if "Needs the admin token" in operation["description"]:
                    self.demand(subject, "requires the admin token")
                for status, response in operation["responses"].items():
                    self.offer(subject, f"answers {status}")
                    for content in response.get("content", {}).values():
                        names = (name for name, _ in fields(content.get("schema", {})))
                        self.offer(subject, *(f"answers {status} with {name}" for name in names))


def _shown(default):
    """A model may gain fields, and an address says nothing."""
    if isinstance(default, msgspec.Struct) or " at 0x" in repr(default):
        return f"a {type(default).__name__}"
    return repr(default)


def _kinds(info):
    """Each alternative of a type. Every member of a closed set is one."""
    match info:
        case msgspec.inspect.Metadata():
            return _kinds(info.type)
        case msgspec.inspect.UnionType():
            return [kind for part in info.types for kind in _kinds(part)]
        case msgspec.inspect.LiteralType():
            return [repr(value) for value in info.values]
        case msgspec.inspect.EnumType():
            return [repr(member.value) for member in info.cls]
        case msgspec.inspect.DictType():
            return [f"a dict of {kind}" for kind in _kinds(info.value_type)]
        case msgspec.inspect.CollectionType():
            return [f"a list of {kind}" for kind in _kinds(info.item_type)]
        case msgspec.inspect.StructType():
            return [info.cls.__name__]
    return [type(info).__name__.removesuffix("Type")]


def _definitions(path):
    """The public names that a module defines, and does not merely import."""
    for node in ast.parse(path.read_text()).body:
        targets = getattr(node, "targets", None) or [getattr(node, "target", node)]
        names = (getattr(target, "id", None) or getattr(target, "name", "_") for target in targets)
        yield from ((name, node) for name in names if not name.startswith("_"))


def public_names(tree):
    """As `module:name`: the exports, the errors, the model, the entry points, and what the manual imports."""
    exports = {
        target.id: node.value
        for node in ast.parse((tree / "sandboxd/__init__.py").read_text()).body
        for target in getattr(node, "targets", ())
    }
    names = {f"sandboxd:{name}" for name in ast.literal_eval(exports["__all__"])}
    for path in (tree / "sandboxd/errors.py", *tree.glob("sandboxd/model/*.py")):
        module = ".".join(path.relative_to(tree).with_suffix("").parts)
        names |= {f"{module}:{name}" for name, _ in _definitions(path)}
    for path in (tree / "README.md", *tree.glob("docs/*.md"), *tree.glob("examples/*.py")):
        for module, imported in re.findall(r"from (sandboxd[\w.]*) import ([\w, ]+)", path.read_text()):
            names |= {f"{module}:{name.strip()}" for name in imported.split(",")}
    # Programs that `sandboxctl setup` wrote import these, and pip's upgrade does not write them again.
    scripts = tomllib.loads((tree / "pyproject.toml").read_text())["project"]["scripts"]
    return sorted({*names, *scripts.values(), "sandboxd.host.launcher.server:main"})


def _command_of(entry_point):
    """The click command that a program's `main` runs."""

    class Found(BaseException):
        pass

    def stop(command, *_, **__):
        raise Found(command)

    try:
        with mock.patch.object(click.Command, "make_context", stop):
            pkgutil.resolve_name(entry_point)()
    except Found as found:
        return found.args[0]


def _tagged_structs(package):
    """A lease record's lines bear their class's name, wherever the class lives."""
    for module in pkgutil.walk_packages(package.__path__, "sandboxd."):
        if not (module.name.startswith(_NOT_IMPORTABLE) or module.name.endswith(".__main__")):
            for value in vars(import_module(module.name)).values():
                if isinstance(value, msgspec.StructMeta) and value.__struct_config__.tag:
                    yield value


def describe(names):
    surface, package = Surface(), import_module("sandboxd")
    tree = Path(package.__file__).parents[1]
    for name in names:
        module, _, attribute = name.partition(":")
        if module == _NOT_IMPORTABLE:
            if node := dict(_definitions(Path(find_spec(module).origin))).get(attribute):
                fields = [it for it in node.body if isinstance(it, ast.AnnAssign)]
                surface.offer(name, *(f"takes {it.target.id}=" for it in fields))
                surface.demand(name, *(f"requires {it.target.id}" for it in fields if not it.value))
            continue
        try:
            value = getattr(import_module(module), attribute)
        except (ImportError, AttributeError):
            continue
        surface.add_value(name, value)
    surface.offer("sandboxd", *(f"exports {name}" for name in package.__all__))
    project = tomllib.loads((tree / "pyproject.toml").read_text())["project"]
    surface.offer("pyproject.toml", *(f"has the extra {name}" for name in project["optional-dependencies"]))
    for group, entries in project["entry-points"].items():
        for name, module in entries.items():
            if find_spec(module):
                surface.offer("pyproject.toml", f"has the entry point {name} in {group}")
    for name, entry_point in project["scripts"].items():
        surface.add_command(f"$ {name}", _command_of(entry_point))
    for struct in set(_tagged_structs(package)):
        config = struct.__struct_config__
        subject = f"the record {config.tag_field}={config.tag}"
        surface.offer(subject)
        surface.add_fields(subject, struct, closed=False)
    return tree, surface


if __name__ == "__main__":
    tree, surface = describe(json.load(sys.stdin))
    json.dump({"tree": str(tree), **dataclasses.asdict(surface)}, sys.stdout)
