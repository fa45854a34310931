"""A seeded soak under kills, freezes, outages and deploys. It exits with 1 on any harm."""

import argparse
import asyncio
import logging
import shutil
import sys
import tempfile
from pathlib import Path

from fiamme.bus.local.binary import find_server, server_version

from . import cluster, one_host
from .soak import Plan

ONE_HOST = {"tasks": 50_000}
CLUSTER = {"tasks": 20_000, "kills": 3, "broker_kills": 2, "deploys": 2}


def main():
    parser = argparse.ArgumentParser(
        "./dev chaos", description=__doc__, argument_default=argparse.SUPPRESS
    )
    option = parser.add_argument
    option("--cluster", action="store_true", help="three brokers and PostgreSQL")
    option("--seed", type=int, help="chooses the order of faults and their victims (1)")
    option("--tasks", type=int, help="50,000, or 20,000 on a cluster")
    option("--copies", type=int, help="how often each task is published (1)")
    option("--kills", type=int, help="of workers (200, or 3 on a cluster)")
    option("--broker-kills", type=int, help="20, or 2 of the stream's leader on a cluster")
    option("--freezes", type=int, help="of workers, past their lease; one host only (3)")
    option("--deploys", type=int, help="rolling, of changed handlers (5, or 2 on a cluster)")
    option("--limit", type=float, help="seconds after which the run fails (900)")
    chosen = vars(parser.parse_args())
    soak, defaults = (cluster, CLUSTER) if chosen.pop("cluster", False) else (one_host, ONE_HOST)
    plan = Plan(**defaults | chosen)
    faults = plan.kills, plan.broker_kills, plan.freezes, plan.deploys
    if min(plan.tasks, plan.copies) < 1 or min(faults) < 0:
        parser.error("--tasks and --copies start at 1, and the numbers of faults at 0")

    logging.getLogger("fiamme").setLevel(logging.ERROR)  # outages are the point
    folder = Path(tempfile.mkdtemp(prefix="fiamme-chaos-"))
    version = ".".join(map(str, server_version(find_server())))
    print(f"seed {plan.seed}, nats-server {version}, working in {folder}", flush=True)
    report = asyncio.run(soak.run(folder, plan, lambda line: print(line, file=sys.stderr)))
    print(report)
    if report.failures:
        sys.exit(f"The logs and the outside world are kept in {folder}")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
