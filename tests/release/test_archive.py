"""The other tests here prove nothing unless the release's processes run the release."""

from hashlib import sha256

from .versions import ARCHIVE

WHERE_MODULES_CAME_FROM = """
import sys, fiamme, fiamme.testing
fiamme.Bus
print(*(getattr(module, "__file__", None) or module.__path__[0]
        for name, module in sys.modules.items() if name.startswith("fiamme")), sep="\\n")
"""


def test_the_archive_is_unchanged():
    digest = "b2ef2d583758f1c237c7698de0d42769dd31d2d65c898b2a8d1df2ddec8dcc1b"
    assert sha256(ARCHIVE.read_bytes()).hexdigest() == digest


def test_the_release_imports_nothing_of_todays(release):
    files = release.python("-c", WHERE_MODULES_CAME_FROM, cwd=".").splitlines()
    assert len(files) > 100
    assert [file for file in files if not file.startswith(str(release.path))] == []
