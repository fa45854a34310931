"""`fiamme run`: serve the agents in some files or modules."""

import asyncio
import io
import logging
import sys
import time
from enum import StrEnum
from functools import partial
from typing import Annotated

import typer
from msgspec.structs import replace

from fiamme.agents.agent import Agent
from fiamme.agents.spec import AgentSpec
from fiamme.agents.worker.worker import Options, Worker
from fiamme.bus.config import load_project
from fiamme.bus.telemetry.export import Export
from fiamme.bus.telemetry.logs import log_context
from fiamme.cli.input.loading import in_users_code, load_agents
from fiamme.cli.options import ConfigOption, HttpOption, LedgerOption, UrlOption, seconds
from fiamme.cli.process import event_loop, shutdown
from fiamme.cli.process.probes import Probes
from fiamme.cli.process.shutdown import Stopper
from fiamme.cli.render import logs
from fiamme.cli.render.terminal import complain
from fiamme.core import Core
from fiamme.protocols.errors import FiammeError

log = logging.getLogger("fiamme")


class Format(StrEnum):
    text = "text"
    json = "json"


class Level(StrEnum):
    debug = "debug"
    info = "info"
    warning = "warning"
    error = "error"


def command(
    targets: Annotated[
        list[str],
        typer.Argument(
            metavar="FILE_OR_MODULE[:name]...",
            help="Every Agent at its top level runs, or only the one named.",
        ),
    ],
    until_idle: Annotated[
        bool,
        typer.Option(
            "--until-idle", help="Stop when nothing is running, waiting or due within a minute."
        ),
    ] = False,
    max_messages: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Stop after handling this many.")
    ] = None,
    max_runtime: Annotated[
        str | None, typer.Option(metavar="TIME", help="Stop after this long, such as 8h.")
    ] = None,
    grace: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="How long handlers may run after a stop. Default: 30s."),
    ] = None,
    log_format: Annotated[
        Format, typer.Option(case_sensitive=False, help="The format of the logs on stderr.")
    ] = Format.text,
    log_level: Annotated[
        Level, typer.Option(case_sensitive=False, help="The lowest level that is logged.")
    ] = Level.info,
    http: HttpOption = None,
    url: UrlOption = None,
    ledger: LedgerOption = None,
    config: ConfigOption = None,
) -> None:
    """Run agents until they are stopped.

    After Ctrl-C or SIGTERM, agents take no more messages, and handlers have the grace time to
    finish. A second signal cancels them. The OTEL_* variables turn on spans and metrics.
    """
    _set_up_output(log_format, log_level)
    export, loop, status = Export(), asyncio.new_event_loop(), 0
    try:
        limit = None if max_runtime is None else seconds(max_runtime, "--max-runtime")
        probes = None if http is None else Probes(http)
        if probes:
            export = Export(probes.prometheus.reader)
            log.info("serving /healthz, /readyz and /metrics at %s", probes.url)
        agents = load_agents(targets)
        core = Core(load_project(url, ledger, config))
        if grace is not None:
            _set_grace(core, seconds(grace, "--grace"))
        # Start exporting after the lifespans, so that a provider set by a lifespan is used.
        options = Options(max_messages=max_messages, before_start=export.start)
        asyncio.set_event_loop(loop)
        event_loop.run_until_complete(
            loop, _serve(core, agents, options, until_idle, limit, probes)
        )
    except Exception as error:
        explained = error if isinstance(error, FiammeError) else in_users_code(error)
        if explained is None:
            raise
        (log.error if log_format is Format.json else complain)(str(explained))
        status = 1
    finally:
        all_ended = shutdown.end_tasks(loop)
        export.finish()
    if not all_ended:
        shutdown.force_exit(status)
    shutdown.exit_despite_threads(status)
    raise typer.Exit(status)


async def _serve(
    core: Core,
    agents: list[Agent],
    options: Options,
    until_idle: bool,
    limit: float | None,
    probes: Probes | None,
) -> None:
    task = asyncio.current_task()
    assert task
    stopper = Stopper(task, core.project.settings.worker.grace)
    stopper.listen()
    if probes:
        probes.watch_loop(core.project.settings.worker.lease)
    try:
        async with core, core.worker(agents, options) as worker:
            stopper.ready = True
            if probes:
                probes.not_ready = partial(_not_ready, worker, stopper)
            log.info("ready: %s", "; ".join(_describe(worker, a.spec) for a in worker.agents))
            if limit is not None:
                shutdown.after(limit, lambda: stopper.stop("--max-runtime"))
            finished = asyncio.create_task(worker.until_finished(or_idle=until_idle))
            waits = [finished, asyncio.create_task(stopper.requested.wait())]
            try:
                done, _ = await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for wait in waits:
                    wait.cancel()
            if finished in done:
                finished.result()
                if not worker.scheduler.failure:
                    used_up = worker.scheduler.finished.is_set()
                    log.info("stopping: %s", "--max-messages reached" if used_up else "idle")
    except asyncio.CancelledError:
        if not stopper.requested.is_set():
            raise
    log.info("stopped")


def _not_ready(worker: Worker, stopper: Stopper) -> str | None:
    if stopper.requested.is_set() or not worker.scheduler.accepting:
        return "draining"
    return None if worker.services.broker.connection.up.is_set() else "the broker is away"


def _describe(worker: Worker, agent: AgentSpec) -> str:
    sources = [pattern for pattern, handler in agent.handlers.items() if not handler.schedule]
    for cron in (ticker.cron for ticker in worker.tickers if ticker.agent == agent.name):
        tick = cron.local(cron.after(time.time()))
        sources.append(f'"{cron.expression}" (next tick {tick.isoformat()})')
    return f"{agent.name} on {', '.join(sources)}"


def _set_grace(core: Core, grace: float) -> None:
    settings = core.project.settings
    settings = replace(settings, worker=replace(settings.worker, grace=grace))
    core.project = replace(core.project, settings=settings)


def _set_up_output(log_format: Format, level: Level) -> None:
    handler = logs.log_to_stderr(logs.Json() if log_format is Format.json else logs.Stamped())
    handler.addFilter(log_context)
    logging.getLogger().setLevel(level.upper())
    logging.getLogger("fiamme").setLevel(logging.NOTSET)
    logging.captureWarnings(True)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # or a pipe would delay print()
