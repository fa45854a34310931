"""Prints the public surface of the `fiamme` that it imports, as JSON. Its argument is a broker.

`offers` are sentences that users may rely on. `demands` lists what each call requires.
"""

import asyncio
import contextlib
import inspect
import io
import json
import re
import runpy
import sys
from pathlib import Path

import fiamme
import fiamme.testing

PROTOCOLS = ("__aenter__", "__aexit__", "__iter__", "__len__", "__getitem__", "__contains__")
UNDOCUMENTED = {"ctx.plan.advanced", "ctx.plan.dump", "ctx.plan.load"}
MADE_BY_FIAMME = {"Context"}

offers, demands = set(), {}


def describe_call(name, function):
    offers.add(f"{name} is {'async' if inspect.iscoroutinefunction(function) else 'not async'}")
    demands[name] = []
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind is parameter.VAR_POSITIONAL:
            offers.add(f"{name} takes any number of arguments from position {position}")
        elif parameter.kind is not parameter.VAR_KEYWORD:
            if parameter.kind is not parameter.POSITIONAL_ONLY:
                offers.add(f"{name} takes {parameter.name} by name")
            if parameter.kind is not parameter.KEYWORD_ONLY:
                offers.add(f"{name} takes {parameter.name} at position {position}")
            if parameter.default is parameter.empty:
                demands[name].append(parameter.name)
            else:
                offers.add(f"{name} has the default {parameter.name}={parameter.default!r}")


def describe_object(name, value):
    for member in dir(value):
        path = f"{name}.{member}"
        if (member.startswith("_") and member not in PROTOCOLS) or path in UNDOCUMENTED:
            continue
        offers.add(f"{path} exists")
        is_method = inspect.isfunction(inspect.getattr_static(value, member, None))
        if is_method and member not in PROTOCOLS:
            describe_call(path, getattr(value, member))


def describe_module(module):
    for name in module.__all__:
        value = getattr(module, name)
        offers.add(f"{module.__name__}.{name} exists")
        if not inspect.isclass(value):
            describe_call(name, value)
            continue
        for base in value.__mro__[1:-1]:
            if base.__module__ == "builtins" or base.__name__ in fiamme.__all__:
                offers.add(f"{name} is a {base.__name__}")
        if name not in MADE_BY_FIAMME:
            with contextlib.suppress(ValueError):  # a plain exception has no signature
                describe_call(name, value)
            describe_object(name, value)


async def describe_instances(url):
    agent = fiamme.Agent("surveyor")

    @agent.on("survey")
    async def survey(_: None, ctx: fiamme.Context) -> None:
        describe_object("ctx", ctx)
        for part in ("db", "plan", "drift"):
            describe_object(f"ctx.{part}", getattr(ctx, part))

    config = {"namespace": Path.cwd().name}
    async with fiamme.Bus(url, ledger="ledger.db", config=config) as bus, bus.running(agent):
        await bus.request("survey")
    for value, attribute in [
        (fiamme, "__version__"),
        (agent, "name"),
        (fiamme.TaskFailed("why"), "kind"),
        (fiamme.TaskFailed("why"), "incident"),
    ]:
        if hasattr(value, attribute):
            offers.add(f"{type(value).__name__}.{attribute} exists")


def help_of(command):
    sys.argv = [*command.split(), "--help"]
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        runpy.run_module("fiamme", run_name="__main__")
    return text.getvalue()


def describe_command(command):
    offers.add(f"{command} exists")
    demands[command] = []
    for title, section in re.findall(r"^(\w[\w ]*):\n((?:  .*\n)+)", help_of(command), re.M):
        for position, entry in enumerate(re.split(r"^  (?=\S)", section, flags=re.M)[1:]):
            if title == "Options":
                describe_option(command, entry)
            elif title == "Arguments":
                offers.add(f"{command} takes argument {position}")
                demands[command] += [f"argument {position}"] * ("required]" in entry)
            else:
                describe_command(f"{command} {entry.split()[0]}")


def describe_option(command, entry):
    words = re.split(r"  |\n", entry)[0].replace(",", "").split()
    value = "" if words[-1].startswith("-") else words.pop()
    for flag in words:
        offers.add(f"{command} takes {flag} with {'a' if value else 'no'} value")
    for choice in re.findall("[a-z]+", value) if "|" in value else ():
        offers.add(f"{command} takes {words[-1]} {choice}")
    if default := re.search(r"\[default:\s+([^;\]]+)", entry):
        offers.add(f"{command} has the default {words[-1]} {default[1]}")
    demands[command] += [words[-1]] * ("required]" in entry)


def describe_settings():
    samples = Path(__file__).with_name("settings.txt").read_text().splitlines()
    files = {line: line.replace("] ", "]\n", 1).encode() for line in samples}
    for encoding in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"):
        files[encoding] = 'namespace = "a"\r\n'.encode(encoding)
    for name, content in files.items():
        Path("sample.toml").write_bytes(content)
        with contextlib.suppress(fiamme.SettingsError):
            fiamme.Bus(config="sample.toml")
            offers.add(f"settings take {name}")


describe_module(fiamme)
describe_module(fiamme.testing)
asyncio.run(describe_instances(sys.argv[1]))
describe_settings()
describe_command("fiamme")
print(json.dumps({"offers": sorted(offers), "demands": demands}))
