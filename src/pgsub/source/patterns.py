"""Reads patterns for names, as pg_dump does."""

import re

from pgsub.core.errors import Usage


def parse_pattern(pattern: str, most: int) -> list[re.Pattern[str]]:
    """One expression for each dotted part. Outside double quotes, letters fold and * and ? are wildcards."""
    parts = [""]
    for token in re.findall(r'"(?:[^"]|"")*"|\[\]|.', pattern, re.DOTALL):
        if token == ".":
            parts.append("")
        elif token == '"':
            raise Usage(f"the pattern {pattern} has an unclosed quote")
        elif token.startswith('"'):
            parts[-1] += re.escape(token[1:-1].replace('""', '"'))
        else:
            folded = token.lower() if token.isascii() else token
            parts[-1] += {"*": ".*", "?": ".", "$": r"\$", "[]": r"\[\]"}.get(token, folded)
    if len(parts) > most:
        raise Usage(f"the pattern {pattern} has too many dots", hint="Put a name that holds a dot in double quotes.")
    try:
        return [re.compile(part, re.DOTALL) for part in parts]
    except re.error as error:
        raise Usage(f"{pattern} is not a valid pattern: {error.msg}", hint="Put the name in double quotes.") from None
