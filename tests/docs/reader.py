"""Following a page from top to bottom, as its reader would."""

import json
import re
import subprocess
from contextlib import chdir
from itertools import zip_longest

import yaml

from fiamme.protocols.calendar.ticks import Cron
from fiamme.protocols.settings.file import parse_settings

from .fixtures import SCENERY
from .output import missing
from .pages import blocks
from .shell import Command, commands


class Reader:
    def __init__(self, folder, scratch, shell, interpreter, nats_binary):
        self._folder, self._scratch = folder, scratch
        self._shell, self._interpreter, self._nats_binary = shell, interpreter, nats_binary

    def follow(self, page):
        for line in SCENERY.get(page.name, ()):
            self._shell.run(Command(line))
        found = blocks(page)
        for block, following in zip_longest(found, found[1:]):
            try:
                if not block.not_run:
                    self._read(block, following)
            except Exception as error:
                error.add_note(f"in the sample at {block}")
                raise

    def _read(self, block, following):
        if block.file_name:
            (self._folder / block.file_name).write_text(self._shell.with_real_values(block.text))
        match block.language:
            case "python":
                self._python(block, following)
            case "sh" | "console":
                for command in commands(block):
                    if not command.not_run:
                        self._shell.run(command)
            case "toml":
                parse_settings(block.text.encode(), str(block))
            case "json":
                for document in re.split(r"\n(?=[{\[])", block.text):
                    json.loads(document)
            case "cron":
                for line in block.text.splitlines():
                    Cron(" ".join(line.split()[:5]), "UTC")
            case "conf":
                self._permissions(block)
            case "yaml":
                yaml.safe_load(block.text)
            case "text" | "mermaid":
                pass
            case _:
                raise AssertionError("give it a known language, or mark it <!-- not run: why -->")

    def _python(self, block, following):
        is_program = "asyncio.run(" in block.text
        if block.file_name:
            assert any(
                block.file_name in command.code.replace(":", " ").split() and not command.not_run
                for later in blocks(block.page)
                if later.line > block.line and later.language in ("sh", "console")
                for command in commands(later)
            ), f"no command runs {block.file_name}"
            if not is_program:
                self._interpreter.define(block)
        elif is_program:
            (self._folder / "sample.py").write_text(self._shell.with_real_values(block.text))
            self._shell.run(Command("python sample.py"))
        else:
            shows_error = following and re.match(r"\w+Error: ", following.text)
            try:
                with chdir(self._scratch):  # a fragment is no step of the page's story
                    self._interpreter.run(block)
            except Exception as error:
                if not shows_error:
                    raise
                # A line of the sample is known by its place in the reader's own file.
                shown = re.sub(r"\w+\.py:\d+:", "...", following.text).splitlines()
                assert not missing(shown, f"{type(error).__name__}: {error}", {})
            else:
                assert not shows_error, "it did not raise the error that the page shows"

    def _permissions(self, block):
        """A NATS server's settings that define sets of permissions."""
        users = ", ".join(
            f"{{user: {name}, password: x, permissions: ${name}}}"
            for name in re.findall(r"^(\w+) = ", block.text, re.MULTILINE)
        )
        file = self._scratch / "nats.conf"
        file.write_text(f"{block.text}\nauthorization {{ users: [{users}] }}\n")
        subprocess.run([self._nats_binary, "-t", "-c", file], check=True)
