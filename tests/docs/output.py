"""Comparing what a page shows with what was printed."""

import re

ID = r"\b(?:[0-9a-f]{32}|[0-9a-f]{12})\b"

# What a page shows, and what it may be in fact. Counts and settings must be as shown.
VARIES = {
    r"\s*\.\.\.\s*": r".*",
    ID: r"([0-9a-f]{32}|[0-9a-f]{12})",
    r"\d{4}-\d\d-\d\d": r"\d{4}-\d\d-\d\d",
    r"\d\d:\d\d:\d\d": r"\d\d:\d\d:\d\d",
    r"\b\d+ms\b|\b\d+\.\d+s\b": r"(?:[\d.]+(?:ms|s|m) ?)+",
    r"(?<=127\.0\.0\.1:)\d+": r"\d+",
    r"/home/\S+": r"\S+",
    r"\s+": r"\s+",
}


def _pattern(line):
    pieces = re.split("(" + "|".join(VARIES) + ")", line.strip())
    varying = re.finditer("|".join(f"({shown})" for shown in VARIES), line.strip())
    pieces[::2] = map(re.escape, pieces[::2])
    pieces[1::2] = [list(VARIES.values())[found.lastindex - 1] for found in varying]
    return "".join(pieces)


def missing(shown, printed, ids):
    """The shown lines that were not printed. Notes in `ids` what each shown id really is."""
    unmatched, absent = [line.strip() for line in printed.splitlines()], []
    for line in filter(str.strip, shown):
        pattern = re.compile(_pattern(line))
        found = next(filter(None, map(pattern.fullmatch, unmatched)), None)
        if not found:
            absent.append(line)
            continue
        unmatched.remove(found.string)
        for fake, real in zip(re.findall(ID, line), found.groups(), strict=True):
            if ids.setdefault(fake[:12], real[:12]) != real[:12]:
                absent.append(line)
    return absent
