"""The outside world: append-only files that no ledger transaction can take back."""

import os
from pathlib import Path


class World:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)

    def add(self, name, entry):
        """One write, so that a kill leaves a whole line or none."""
        file = os.open(self.folder / name, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o644)
        try:
            os.write(file, f"{entry}\n".encode())
        finally:
            os.close(file)

    def entries(self, name):
        return self._read(name).splitlines()

    def count(self, name):
        return self._read(name).count("\n")

    def has(self, name, entry):
        return f"\n{entry}\n" in "\n" + self._read(name)

    def _read(self, name):
        file = self.folder / name
        return file.read_text() if file.exists() else ""
