"""MkDocs hooks: the README and the changelog become pages, and docstrings the API reference."""

import importlib
import inspect
from functools import cached_property
from pathlib import Path

from mkdocs.exceptions import PluginError
from mkdocs.structure.files import File

PUBLIC_MODULES = [
    "marl_wrappers",
    "marl_wrappers.exports",
    "marl_wrappers.testing",
    "marl_wrappers.experiments",
    "marl_wrappers.compat",
]


def public_objects():
    """Yields `(module, name, object)`, each object under the first module that offers it."""
    seen = set()
    for module in map(importlib.import_module, PUBLIC_MODULES):
        for name in sorted(module.__all__):
            value = getattr(module, name)
            if not inspect.ismodule(value) and value not in seen:
                seen.add(value)
                yield module.__name__, name, value


def public_members(owner):
    """The public methods and properties that a class has from this library."""
    ours = [base for base in getattr(owner, "__mro__", ()) if "marl_wrappers" in base.__module__]
    return {
        name: getattr(owner, name)
        for base in reversed(ours)
        for name, value in vars(base).items()
        if not name.startswith("_")
        and (
            inspect.isfunction(value)
            or isinstance(value, (property, cached_property, classmethod, staticmethod))
        )
    }


def undocumented(name, value):
    # Named tuples and dataclasses make up a docstring from their signature.
    if not value.__doc__ or value.__doc__.startswith(f"{name}("):
        yield name
    for member_name, member in public_members(value).items():
        if not inspect.getdoc(member):
            yield f"{name}.{member_name}"


def on_files(files, config):
    for name, page in [("README.md", "index.md"), ("CHANGELOG.md", "CHANGELOG.md")]:
        text = (Path(config.docs_dir).parent / name).read_text(encoding="utf-8")
        files.append(File.generated(config, page, content=text.replace("](docs/", "](")))
    return files


def on_page_markdown(markdown, page, **_):
    if page.file.src_uri != "api.md":
        return markdown
    sections = {}
    for module, name, value in public_objects():
        if missing := list(undocumented(name, value)):
            raise PluginError(f"These public names have no docstring: {missing}")
        # `TimeStep` is dm_env's class, and we describe it in our own words.
        home = value.__module__ if value.__module__.startswith("marl_wrappers") else module
        sections.setdefault(module, []).append(f"::: {home}.{value.__qualname__}\n")
    return markdown + "".join(f"\n## {m}\n\n" + "\n".join(items) for m, items in sections.items())
