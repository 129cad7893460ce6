"""Lists what is public. `make public-api` records it in public_api.txt."""

import argparse
import dataclasses
import enum
import importlib
import inspect
import pkgutil
import re
import sys
from pathlib import Path
from unittest import mock

import ringreduce
from ringreduce.bench import command as bench
from ringreduce.core.settings import Settings
from ringreduce.doctor import command as doctor
from ringreduce.launch.request import flags

MODULES = ["", ".optim", ".torch", ".tensorflow", ".keras", ".keras.callbacks", ".jax"]
MODULES += [f"{each}.elastic" for each in ("", ".torch", ".keras", ".tensorflow", ".jax")]
MODULES += [".ray", ".ray.ray_logger", ".spark"]
ALIASES = {".tensorflow.keras": ".keras", ".tensorflow.keras.callbacks": ".keras.callbacks"}
ALIASES[".tensorflow.keras.elastic"] = ".keras.elastic"
# Classes with no public name, of which functions return instances.
RETURNED = {
    "a Keras optimizer": "ringreduce.keras.optimizer:_Distributed",
    "a tf.compat.v1 optimizer": "ringreduce.tensorflow.v1.optimizer:V1Optimizer",
}


def signature_of(function):
    plain = inspect.signature(function)
    parameters = [each.replace(annotation=each.empty) for each in plain.parameters.values()]
    text = str(plain.replace(parameters=parameters, return_annotation=plain.empty))
    return text.replace(repr(ringreduce.global_process_set), "global")


def is_ours(thing):
    return getattr(thing, "__module__", "").startswith("ringreduce")


def attributes_set_by(kind):
    source = inspect.getsource(kind) if "__init__" in vars(kind) else ""
    targets = re.findall(r"^ *(self\.[\w., ]+)(?::.*)? = ", source, re.MULTILINE)
    return [*inspect.get_annotations(kind), *re.findall(r"self\.(\w+)(?![\w.])", " ".join(targets))]


def members_of(kind, makers):
    ours = [base for base in kind.__mro__ if is_ours(base)]
    names = {name for base in ours for name in (*vars(base), *attributes_set_by(base))}
    return sorted(name for name in names if not name.startswith("_") or name in makers)


def lines_for(name, thing, makers=("__init__", "__new__")):
    if isinstance(thing, enum.Enum | int):
        yield f"{name} = {int(thing)}"
    elif inspect.isclass(thing):
        public_bases = [b.__name__ for b in thing.__mro__[1:-1] if issubclass(b, Exception)]
        yield f"{name}: class {' '.join(public_bases)}".strip()
        for member in members_of(thing, makers):
            value = getattr(thing, member, None)
            is_method = inspect.isfunction(value)
            yield f"{name}.{member}{signature_of(value) if is_method else ''}"
    elif inspect.isfunction(thing):
        yield f"{name}{signature_of(thing)}"
    else:
        yield name


def flags_of(command, parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, subcommand in action.choices.items():
                yield from flags_of(f"{command} {name}", subcommand)
        elif action.help != argparse.SUPPRESS or command == "ringrun":
            yield from (f"{command} {flag}" for flag in sorted(action.option_strings))


def public_lines():
    seen = {}
    for engine in (
        "pyspark",
        "ray",
        "ray.exceptions",
        "ray.util.queue",
        "ray.util.scheduling_strategies",
    ):
        sys.modules[engine] = mock.MagicMock()  # Only `make test-all` installs them.
    for suffix in MODULES:
        module = importlib.import_module(f"ringreduce{suffix}")
        for name in sorted(module.__all__):
            thing, full_name = getattr(module, name), f"{module.__name__}.{name}"
            if type(thing).__name__ == "Shortcut":
                thing = thing.__wrapped__
            # Two functions that share a body today need not for ever.
            key = (id(thing), name if inspect.isfunction(thing) else None)
            if key in seen and not isinstance(thing, int):
                yield f"{full_name} is {seen[key]}"
            else:
                seen[key] = full_name
                yield from lines_for(full_name, thing)
    for suffixes in ALIASES.items():
        alias, module = (importlib.import_module(f"ringreduce{suffix}") for suffix in suffixes)
        if all(getattr(alias, name) is getattr(module, name) for name in module.__all__):
            yield f"{alias.__name__} has all of {module.__name__}"
    for name, path in RETURNED.items():
        yield from lines_for(name, pkgutil.resolve_name(path), makers=())
    yield from flags_of("ringrun", flags._parser())
    for name, command in (("bench", bench), ("doctor", doctor)):
        command.add_parser(parser := argparse.ArgumentParser())
        yield from flags_of(f"ringreduce {name}", parser)
    for setting in dataclasses.fields(Settings):
        yield f"RINGREDUCE_{setting.name.upper()} {setting.metadata['horovod']}".strip()
    sources = "".join(file.read_text() for file in Path(ringreduce.__path__[0]).rglob("*.py"))
    yield from sorted(set(re.findall(r'"(HOROVOD_\w+)"', sources)))


if __name__ == "__main__":
    print("\n".join(public_lines()))
