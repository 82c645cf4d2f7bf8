"""The public interface of whichever mixmin is imported, in the form in which a release's is recorded."""

import argparse
import dataclasses
import inspect
import pkgutil
from contextlib import suppress
from unittest import mock

from pydantic import TypeAdapter


def describe(name):
    """A function's parameters, a record's fields, or an exception's bases."""
    found = pkgutil.resolve_name(name)
    if inspect.isclass(found) and issubclass(found, Exception):
        return {"bases": [base.__name__ for base in found.__mro__]}
    if dataclasses.is_dataclass(found):
        own = [field.name for field in dataclasses.fields(found)]
        return {"members": sorted({*own, *(name for name in vars(found) if not name.startswith("_"))})}
    if not inspect.isfunction(found):
        return {}
    parameters = inspect.signature(found).parameters.values()
    return {
        "parameters": [
            [one.name, one.kind.name, "required" if one.default is one.empty else repr(one.default)]
            for one in parameters
        ]
    }


def flags(main, command):
    """Each flag and positional argument of a subcommand, with its choices."""
    parse, found = argparse.ArgumentParser.parse_args, {}

    def record(parser, argv=None):
        if list(argv) == [command]:
            return parse(parser, argv)
        for action in parser._actions:
            found.update(dict.fromkeys(action.option_strings or [action.dest], sorted(action.choices or ())))
        raise SystemExit

    with mock.patch.object(argparse.ArgumentParser, "parse_args", record), suppress(SystemExit):
        main([command])
    return found


def config_keys():
    """Each key, with its default and the words that it takes."""
    from mixmin import Config

    schema = TypeAdapter(Config).json_schema()

    def forms(node):
        node = schema["$defs"][node["$ref"].rpartition("/")[2]] if "$ref" in node else node
        return [form for part in node.get("anyOf", ()) for form in forms(part)] or [node]

    def walk(section, prefix):
        for name, node in section.get("properties", {}).items():
            words = sorted(word for form in forms(node) for word in form.get("enum", ()))
            default = node.get("default", "required" if name in section.get("required", ()) else None)
            yield prefix + name, {"default": None if isinstance(default, dict) else default, "words": words}
            for form in forms(node):
                yield from walk(form, f"{prefix}{name}.")
                if isinstance(named := form.get("additionalProperties"), dict):
                    yield from walk(forms(named)[0], f"{prefix}{name}.NAME.")

    return dict(walk(schema, ""))
