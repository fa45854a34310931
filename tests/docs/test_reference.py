"""The manual names all that exists, and nothing that does not."""

import inspect
import json
import re
import shlex
from functools import cache
from urllib.parse import unquote, urlsplit

import pytest

import fiamme
import fiamme.testing
from fiamme.agents.context.db import Db
from fiamme.cli import main

from .pages import PAGES, ROOT, anchors, blocks, code_spans, links
from .shell import Command, commands

DOCS = ROOT / "docs"
SIGNED = ("Agent", "Bus", "Retry", "log_context", "once")
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@each_page
def test_links_resolve(page):
    broken = []
    for link in map(urlsplit, links(page)):
        if not link.scheme:
            target = page.parent / unquote(link.path) if link.path else page
            if not target.exists() or (link.fragment and link.fragment not in anchors(target)):
                broken.append(link.geturl())
    assert not broken


def test_the_readme_lists_every_page():
    assert {f"docs/{page.name}" for page in PAGES[1:]} <= set(links(PAGES[0]))


@each_page
def test_nothing_is_installed_by_name(page):
    """Fiamme is on no package index, so a package of that name would be a stranger's."""
    assert not re.search(r"(install|uv add) ['\"]?fiamme(?!\S* @ )", page.read_text())


@cache
def command_named(name):
    return main.load_command(name)


def resolve(words):
    assert words[0] in main.COMMANDS, f"there is no `fiamme {words[0]}`"
    command, rest = command_named(words[0]), words[1:]
    if rest and rest[0] in getattr(command, "commands", ()):
        return command.commands[rest[0]], rest[1:]
    return command, rest


def options_of(command):
    names = (name for each in command.params for name in (*each.opts, *each.secondary_opts))
    return {name for name in names if name.startswith("--")}


def fiamme_commands(block):
    if block.language == "cron":
        lines = map(Command, block.text.splitlines())
    else:
        lines = commands(block) if block.language in ("sh", "console") else []
    for line in lines:
        words = shlex.shlex(line.code, posix=True, punctuation_chars=True)
        words.whitespace_split = True
        for part in re.split(r"\0[|&;<>]+(?:\0|$)", "\0".join(words)):
            if found := re.search(r"(?:^|[\0/])fiamme\0(.+)", part):
                yield found[1].split("\0")


@each_page
def test_commands_parse(page):
    for block in blocks(page):
        for words in fiamme_commands(block):
            command, arguments = resolve(words)
            if "--help" not in arguments:
                assert not hasattr(command, "commands"), f"{block} names no sub-command"
                command.make_context(str(block), arguments).close()


@each_page
def test_options_in_prose_and_synopses_exist(page):
    synopses = [
        line
        for block in blocks(page)
        if block.language == "text"
        for line in re.sub(r"\n +\[", " [", block.text).splitlines()
    ]
    for text in code_spans(page) + synopses:
        if re.match(r"fiamme (?!help\b)[a-z]+( |$)", text):
            command, arguments = resolve(text.split(" -- ")[0].split()[1:])
            named = set(re.findall(r"--[a-z-]+", " ".join(arguments)))
            assert named <= options_of(command) | {"--help"}, text


@pytest.mark.parametrize("name", main.COMMANDS)
def test_each_command_is_in_the_reference(name):
    """With its options, there or on another page that speaks of it."""
    assert f"fiamme {name}" in (DOCS / "commands.md").read_text()
    text = "".join(text for page in PAGES if f"fiamme {name}" in (text := page.read_text()))
    command = command_named(name)
    for each in getattr(command, "commands", {name: command}).values():
        assert options_of(each) <= set(re.findall(r"--[a-z-]+", text))


def call_of(name, function):
    """As the reference writes it: no types, and no `self`."""
    parameters = [
        each.replace(annotation=each.empty)
        for each in inspect.signature(function).parameters.values()
        if each.name != "self"
    ]
    call = name + str(inspect.Signature(parameters))
    return re.sub(r"'([^']*)'", lambda text: json.dumps(text[1]), call)


def test_each_public_name_is_in_the_reference():
    spans = {re.sub(r"^(await |async with |@)", "", each) for each in code_spans(DOCS / "api.md")}
    wanted = {call_of(name, getattr(fiamme, name)) for name in SIGNED}
    holders = {"agent": fiamme.Agent, "bus": fiamme.Bus, "ctx": fiamme.Context, "ctx.db": Db}
    for holder, kind in holders.items():
        for name, member in vars(kind).items():
            if not name.startswith("_") and (name := f"{holder}.{name}") not in holders:
                wanted.add(call_of(name, member) if callable(member) else name)
    for record in (fiamme.HeldMessage, fiamme.Incident, fiamme.Message, fiamme.Receipt):
        wanted.update(record.__struct_fields__)
    assert wanted - spans == set()
    assert set(fiamme.__all__) - {span.partition("(")[0] for span in spans} == set()

    kit = (DOCS / "testing.md").read_text() + " ".join(spans)
    assert [name for name in fiamme.testing.__all__ if name not in kit] == []


def test_the_telemetry_page_has_the_attributes_and_metrics_of_the_source():
    files = [*ROOT.glob("agents/**/*.py"), *ROOT.glob("bus/telemetry/*.py")]
    files += ROOT.glob("bus/reports/*_gauges.py")
    files.append(ROOT / "facade/integrations/core/spans.py")
    source = "".join(file.read_text() for file in files)
    name = r"(?:fiamme|messaging|gen_ai|server|error)\.[a-z_.]+"
    emitted = set(re.findall(rf'(?<!getLogger\()"({name})"', source))
    emitted |= {f"fiamme.{event}" for event in re.findall(r'add_event\("(\w+)"', source)}
    emitted |= {f"fiamme.{kind}.name" for kind in re.findall(r'\.inner\("(\w+)"', source)}
    assert emitted == {s for s in code_spans(DOCS / "telemetry.md") if re.fullmatch(name, s)}
