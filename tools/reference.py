"""Writes the reference from the docstrings, the commands' help and the messages in the source.

python tools/reference.py FOLDER
"""

import argparse
import ast
import importlib
import inspect
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import ringreduce
from ringreduce.bench import command as bench
from ringreduce.doctor import command as doctor
from ringreduce.launch.request import flags

# Each page has its title, its modules, and the private modules whose docstrings explain a topic.
PAGES: dict[str, tuple[str, list[str], dict[str, str]]] = {
    "ringreduce": (
        "NumPy and CuPy",
        ["", ".optim", ".elastic"],
        {"Sharding": ".training.shards", "Slow ranks": ".training.relaxed", "GPUs": ".gpu"},
    ),
    "torch": ("PyTorch", [".torch", ".torch.elastic"], {}),
    "keras": (
        "Keras",
        [".keras", ".keras.callbacks", ".keras.elastic"],
        {"Keras 2": ".tensorflow.keras"},
    ),
    "tensorflow": ("TensorFlow", [".tensorflow", ".tensorflow.elastic"], {}),
    "jax": ("JAX", [".jax", ".jax.elastic"], {}),
    "clusters": ("Ray and Spark", [".ray", ".ray.ray_logger", ".spark"], {}),
}
NOTICES = ("warning", "warn", "say", "_say", "_notify_once", "kill_now", "Finding")
NOTE = "<!-- `make docs` writes this page from the source. -->"


def prose_of(thing: object) -> str:
    text, _, arguments = inspect.cleandoc(thing.__doc__ or "").partition("Args:\n")
    return f"{text}{re.sub(r'(?m)^ {4}([^ :][^:]*):', bullet, arguments)}".strip()


def bullet(match: re.Match[str]) -> str:
    return f"- `{match[1]}`:"


def signature_of(thing: Any) -> str:
    plain = inspect.signature(thing)
    shown = [
        p.replace(annotation=p.empty)
        for p in plain.parameters.values()
        if p.name not in ("self", "cls")
    ]
    text = str(plain.replace(parameters=shown, return_annotation=plain.empty))
    return text.replace(repr(ringreduce.global_process_set), "global_process_set")


def entry(name: str, thing: Any) -> Iterator[str]:
    yield f"### `{name}`"
    if any(map(inspect.isfunction, (thing, *map(vars(thing).get, ("__init__", "__new__"))))):
        yield f"```text\n{name}{signature_of(thing)}\n```"
    yield prose_of(thing)
    for member, value in vars(thing).items() if inspect.isclass(thing) else ():
        function = value.fget if isinstance(value, property) else getattr(value, "__func__", value)
        if inspect.isfunction(function) and function.__doc__ and not member.startswith("_"):
            call = "" if isinstance(value, property) else signature_of(function)
            yield f"**`{member}{call}`**"
            yield prose_of(function)


def module_section(module: Any, seen: dict[int, str]) -> Iterator[str]:
    yield f"## `{module.__name__}`"
    yield prose_of(module)
    constants, borrowed = [], []
    for name in sorted(module.__all__, key=str.lower):
        thing = getattr(module, name)
        thing = thing.__wrapped__ if type(thing).__name__ == "Shortcut" else thing
        if not (inspect.isfunction(thing) or inspect.isclass(thing)):
            constants.append(f"`{name}`")
        elif seen.setdefault(id(thing), module.__name__) != module.__name__:
            borrowed.append(f"`{name}`")
        else:
            yield from entry(name, thing)
    if constants or borrowed:
        yield f"### Other names in `{module.__name__}`"
        yield ", ".join([*constants, *borrowed])


def ours(suffix: str) -> Any:
    return importlib.import_module(f"ringreduce{suffix}")


def commands() -> Iterator[str]:
    os.environ["COLUMNS"] = "100"
    parsers = {name: argparse.ArgumentParser(f"ringreduce {name}") for name in ("doctor", "bench")}
    doctor.add_parser(parsers["doctor"])
    bench.add_parser(parsers["bench"])
    for parser, module in zip(
        [flags._parser(), *parsers.values()], [".launch", ".doctor", ".bench"], strict=True
    ):
        yield from (
            f"## {parser.prog}",
            f"```text\n{parser.format_help()}```",
            prose_of(ours(module)),
        )
    yield from ("## Variables", prose_of(ours(".core.settings")))


def text_of(node: ast.expr) -> str:
    if isinstance(node, ast.JoinedStr):
        return "".join(map(text_of, node.values))
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else "…"


def messages() -> Iterator[str]:
    yield "`…` stands for a name or a number. A few messages are put together from shorter parts."
    root, found = Path(ringreduce.__path__[0]), dict[str, set[str]]()
    for file in sorted(root.rglob("*.py")):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Call) and node.args:
                name = getattr(node.func, "attr", getattr(node.func, "id", ""))
                text = re.sub(r"(…|%[.\d]*[sdrf])+", "…", " ".join(text_of(node.args[0]).split()))
                if (name in NOTICES or name.endswith("Error")) and len(text.split()) > 3:
                    kind = "Notices" if name in NOTICES else name
                    found.setdefault(kind, set()).add(text)
    for kind, texts in sorted(found.items()):
        yield from (f"## {kind}", "\n".join(["```text", *sorted(texts), "```"]))


def pages() -> Iterator[tuple[str, str, list[str]]]:
    seen: dict[int, str] = {}
    for name, (title, modules, topics) in PAGES.items():
        parts = [part for suffix in modules for part in module_section(ours(suffix), seen)]
        parts += [
            part for t, suffix in topics.items() for part in (f"## {t}", prose_of(ours(suffix)))
        ]
        yield name, title, parts
    yield "commands", "Commands and variables", list(commands())
    yield "messages", "Errors and notices", list(messages())


def main(folder: Path) -> None:
    for engine in ("pyspark", "ray", "ray.exceptions", "ray.util.queue"):
        sys.modules[engine] = mock.MagicMock()  # Our docstrings do not need them.
    sys.modules["ray.util.scheduling_strategies"] = mock.MagicMock()
    folder.mkdir(exist_ok=True)
    written = list(pages())
    links = "\n".join(f"- [{title}]({name}.md)" for name, title, _ in written)
    public = "The names on these pages are public, and keep working in every later release."
    for name, title, parts in [*written, ("index", "Reference", [public, links])]:
        text = "\n\n".join(filter(None, [f"# {title}", NOTE, *parts]))
        (folder / f"{name}.md").write_text(f"{text}\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
