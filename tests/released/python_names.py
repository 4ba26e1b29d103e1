"""Describes Python names as plain data, and finds the changes that would break a caller or a subclass."""

import ast
import dataclasses
import functools
import importlib
import inspect
import itertools
import pkgutil
import re
import textwrap
from pathlib import Path

import tutti

ROOT = Path(__file__).parents[2]
_CALLED_DUNDERS = {"__init__", "__call__", "__enter__", "__aenter__", "__iter__", "__len__", "__contains__"}
_PLAIN = (bool, int, float, str, bytes, type(None))


def resolve(path):
    """`path` is MODULE:NAME. As `from MODULE import NAME`, so NAME may be a submodule."""
    module, name = path.split(":")
    return getattr(__import__(module, fromlist=[name]), name)


def describe(value):
    if inspect.ismodule(value):
        return {"members": {name: describe(getattr(value, name)) for name in _defined_in(value)}}
    if inspect.isclass(value) and _is_ours(value):
        return _describe_class(value)
    if inspect.isfunction(value):
        return {"arguments": _arguments(value), "async": _is_async(value)}
    return {}


def breaks(path, released, value):
    """Each way in which `value` no longer fits its released description."""
    if "arguments" in released:
        yield from _call_breaks(path, released, value)
    if inspect.isclass(value):
        for name in set(getattr(value, "__abstractmethods__", ())) - set(released.get("abstract", ())):
            yield f"{path}.{name} is newly abstract"
    members = _members(value) if inspect.isclass(value) else {}
    for name, member in released.get("members", {}).items():
        if name in members or hasattr(value, name):
            yield from breaks(f"{path}.{name}", member, _member(value, name))
        else:
            yield f"{path}.{name} is gone"


def _call_breaks(path, released, value):
    if not callable(value) or _is_async(value) != released["async"]:
        yield f"{path} is no longer called in the same way"
        return
    old, new = released["arguments"], _arguments(value)
    by_name = {_name(argument): argument for argument in new}
    for argument in old:
        # One that was required may gain a default.
        if (now := by_name.get(_name(argument))) != argument and (now or "").split("=")[0] != argument:
            yield f"{path} took {argument}, and now takes {now}"
    positional = [_name(argument) for argument in itertools.takewhile(lambda x: x[0] != "*", old)]
    if positional != [_name(argument) for argument in new[: len(positional)]]:
        yield f"{path} takes its arguments in another order"
    for name in by_name.keys() - set(map(_name, old)):
        if "=" not in by_name[name] and name[0] != "*":
            yield f"{path} has a new required argument, {name}"


def _name(argument):
    return argument.split("=")[0]


def _arguments(function):
    """As `name`, `name=default`, `*args` and `**options`. A lone `*` precedes keyword-only arguments."""
    arguments = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and not any(x[0] == "*" for x in arguments):
            arguments.append("*")
        stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "")
        default = repr(parameter.default) if isinstance(parameter.default, _PLAIN) else "..."
        arguments.append(
            stars + parameter.name + (f"={default}" * (parameter.default is not parameter.empty))
        )
    return arguments


def _is_async(function):
    return inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)


def _is_ours(value):
    module = getattr(value, "__module__", None) or ""
    return module.startswith("tutti") and not module.startswith("tutti.v1")


def _describe_class(cls):
    members = {name: describe(_member(cls, name)) for name in sorted(_members(cls))}
    return {"members": members, "abstract": sorted(getattr(cls, "__abstractmethods__", ()))}


def _member(owner, name):
    return getattr(owner, name, None)


@functools.cache
def _members(cls):
    """The public names of a class and of its instances, with those that it inherits from Tutti's classes."""
    names = set()
    for base in filter(_is_ours, cls.__mro__):
        names |= {*vars(base), *inspect.get_annotations(base), *_set_on_self(base)}
    if dataclasses.is_dataclass(cls):
        names.add("__init__")
    return {name for name in names if name[0] != "_" or name in _CALLED_DUNDERS}


def _set_on_self(cls):
    for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(cls)))):
        is_stored = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        if is_stored and getattr(node.value, "id", None) == "self":
            yield node.attr


def _defined_in(module):
    """The public names that a module defines, as opposed to those that it imports."""
    names = list(getattr(module, "__all__", ()))
    for node in ast.parse(inspect.getsource(module)).body:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            names.append(node.name)
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            names += [x.id for target in targets for x in ast.walk(target) if isinstance(x, ast.Name)]
    return sorted({name for name in names if name[0] != "_" and name != "logger" and len(name) > 1})


def offered():
    """Every MODULE:NAME that a user is led to: by the package `tutti`, the manual or the examples."""
    paths = set()
    for info in pkgutil.walk_packages(tutti.__path__, "tutti."):
        if not info.name.startswith(("tutti.v1", "tutti.__main__")):
            paths |= _all_of(info.name)
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    for text in (page.read_text() for page in pages):
        for code in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
            paths |= _imports(code)
        for module, name in re.findall(r"`(tutti_\w+(?:\.\w+)*)\.(\w+)`", text):
            paths.add(f"{module}:{name}")
    for example in ROOT.glob("examples/*.py"):
        paths |= _imports(example.read_text())
    # A plugin begins as a copy of one of the files that this page links to, and implements an interface.
    extending = (ROOT / "docs" / "extending.md").read_text()
    modules = re.findall(r"\]\(\.\./[\w/]*?(tutti_[\w/]+?)(?:/__init__)?\.py\)", extending)
    modules += re.findall(r"`(tutti_\w+\.family)\.", extending)
    for module in (name.replace("/", ".") for name in modules):
        paths |= _all_of(module) | _imports(inspect.getsource(importlib.import_module(module)))
    return sorted(paths)


def _all_of(module):
    return {f"{module}:{name}" for name in _defined_in(importlib.import_module(module))}


def _imports(code):
    nodes = [node for node in ast.walk(ast.parse(code)) if isinstance(node, ast.ImportFrom)]
    return {f"{x.module}:{alias.name}" for x in nodes if x.module.startswith("tutti") for alias in x.names}
