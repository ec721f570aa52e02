"""Text for people: safe on a terminal, and helpful when a name is misspelt."""

import difflib
import re
from collections.abc import Iterable

# C0 and C1 controls, line separators, bidirectional overrides and lone surrogates.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out the characters that could move a terminal's cursor or forge a line."""
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def unknown(what: str, name: str, known: Iterable[str]) -> str:
    """A message such as `unknown key "intervall" (did you mean "interval"?)`."""
    choices = sorted(known)
    if close := difflib.get_close_matches(name.lower(), choices, n=1):
        hint = f'did you mean "{close[0]}"?'
    else:
        hint = f"choose from: {', '.join(choices)}" if choices else "none is defined"
    return f'unknown {what} "{name}" ({hint})'
