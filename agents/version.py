"""The default version of an agent: a digest of the project's source code."""

import contextlib
import hashlib
import site
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path


def source_version(functions: Iterable[object]) -> str:
    """Digest every imported file outside site-packages and the standard library.

    The packages that define `functions` count wherever they are, since a project may be installed.
    """
    own = {_package(getattr(function, "__module__", None) or "") for function in functions}
    folders = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "scripts")]
    installed = (*folders, *site.getsitepackages(), site.getusersitepackages())
    digests = set()
    for name, module in sys.modules.copy().items():
        file = getattr(module, "__dict__", {}).get("__file__")
        if not isinstance(file, str) or _package(name) == "fiamme":
            continue
        if _package(name) in own or not (file.startswith(installed) or "site-packages" in file):
            with contextlib.suppress(OSError):
                digests.add(hashlib.sha256(Path(file).read_bytes()).digest())
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()[:12]


def _package(module: str) -> str:
    return module.partition(".")[0]
