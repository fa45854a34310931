"""The exporter that `fiamme run` sets up. Every traced contender uses it."""

import os
from contextlib import contextmanager


@contextmanager
def exporting(collector: str | None):
    if not collector:
        yield
        return
    # Imported here, since the first release runs this file too, and this module is internal.
    from fiamme.bus.telemetry.export import Export

    os.environ["OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"] = f"{collector}/v1/traces"
    export = Export()
    export.start()
    try:
        yield
    finally:
        export.finish()
