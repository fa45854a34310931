"""Runs the `fiamme` command lines that stdin lists, and prints their results as JSON.

Each line gets its own process. That process is forked, so the slow imports happen once.
"""

import json
import os
import runpy
import sys
import tempfile

import typer  # noqa: F401

from fiamme import Bus  # noqa: F401

results = []
for line in json.load(sys.stdin):
    stdout, stderr = (tempfile.TemporaryFile("w+") for _ in range(2))  # noqa: SIM115
    if (child := os.fork()) == 0:
        os.dup2(stdout.fileno(), 1)
        os.dup2(stderr.fileno(), 2)
        sys.argv = ["fiamme", *line]
        runpy.run_module("fiamme", run_name="__main__")
        sys.exit()
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    with stdout, stderr:
        stdout.seek(0)
        stderr.seek(0)
        results.append({"status": status, "stdout": stdout.read(), "stderr": stderr.read()})
print(json.dumps(results))
