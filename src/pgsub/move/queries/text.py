"""What pgsub reads from a statement's text, and the few ways in which it changes one. No I/O.

Nothing here keeps a server safe. Whether a text is one statement, and whether it has an effect, the server judges.
"""

import re
from collections.abc import Mapping

_DEEPEST_COMMENT = 8


def _comment(depth: int) -> str:
    """The pattern of a /* comment */, which may hold others. One that lies too deep reaches to the end."""
    inner = _comment(depth - 1) if depth else r"/\*.*"
    return rf"/\* (?: {inner} | [^*] | \*(?!/) )*+ (?:\*/)?"


# The parts of a statement in which no word is a keyword. A quote that is not closed reaches to the end.
_OPAQUE = re.compile(
    rf"""(?=[-/"'$\d.EeBbXxNnUu])(?:
        (?P<comment> --[^\n]* | {_comment(_DEEPEST_COMMENT)} )
      | (?P<name> "[^"]*" )
      | (?P<string> (?<![\w$]) [Ee]' (?: [^'\\]++ | \\. | '' | '[ \t]*\n\s*' )*+ '?
                  | (?: (?<![\w$]) (?:[BbXxNn]|[Uu]&) )? ' (?: [^']++ | '' )*+ '?
                  | (?<![\w$]) \$ (?P<tag> (?:[^\W\d]\w*)? ) \$ .*? (?: \$(?P=tag)\$ | \Z ) )
      | (?P<parameter> (?<![\w$]) \$\d+ )
      | (?P<number> (?<![\w$]) \.?\d (?: [Ee][-+]\d | [\w.] )* ))""",
    re.VERBOSE | re.DOTALL,
)
_LIST = re.compile(r"(?:\?|\$\d+)(?:, ?(?:\?|\$\d+)){2,}")
_ROWS = re.compile(r"(\([^()]{1,500}\))(?:, ?\1)+")
_PLANNABLE = re.compile(r"[\s(]*(select|insert|update|delete|merge|with|values|table)\b", re.IGNORECASE)
_CLAUSES = re.compile(r"[()]|(?<![\w.$])(?:order\s+by|distinct\s+on|limit|offset|fetch)\b(?!\$)", re.IGNORECASE)
_TYPED_CONSTANT = re.compile(
    r"\b(interval|date|time(?:stamp)?(?:tz| with(?:out)? time zone)?|numeric|jsonb?|uuid) (\$\d+)", re.IGNORECASE
)
_OF_PGSUB = re.compile(r"\bpgsub[._]|\bhashint4extended\(|\bpg_export_snapshot\(")  # above all, verify's checksums
_EXTRACTED_FIELD = re.compile(r"(\bextract ?\(\s*)\$\d+", re.IGNORECASE)


def _without_value(found: re.Match[str]) -> str:
    kind = found.lastgroup
    return " " if kind == "comment" else found[0] if kind in ("name", "parameter") else "?"


def shape(statement: str) -> str:
    """One line with no value and no comment. Statements that differ only in values, or in their number, have one."""
    line = " ".join(_OPAQUE.sub(_without_value, statement).split()).rstrip("; ")
    return _ROWS.sub(r"\1, ...", _LIST.sub("?, ...", line))


def is_plannable(shaped: str) -> bool:
    return bool(_PLANNABLE.match(shaped))


def _blanked(statement: str) -> str:
    """The statement with blanks for its opaque parts, so that a place in one is the same place in the other."""
    return _OPAQUE.sub(lambda found: (" " if found.lastgroup == "comment" else "?") * len(found[0]), statement)


def trimmed(statement: str) -> str:
    """Without its semicolon, and without a comment at either end."""
    blank = _blanked(statement)
    return statement[len(blank) - len(blank.lstrip()) : len(blank.rstrip("; \t\n\r"))]


def split(script: str) -> list[str] | None:
    """Cut at each semicolon. The last part is what follows the last one. Returns None if a quote is still open."""
    from sqlglot import TokenError, TokenType, tokenize  # It is slow to load, and few commands need it.

    try:
        ends = [token.start for token in tokenize(script, "postgres") if token.token_type is TokenType.SEMICOLON]
    except TokenError:
        return None
    return [script[start + 1 : end] for start, end in zip([-1, *ends], [*ends, len(script)], strict=True)]


def parameters(statement: str) -> set[str]:
    return {found[0] for found in _OPAQUE.finditer(statement) if found.lastgroup == "parameter"}


def has_word_at_parameter(statement: str) -> bool:
    """As in $1AND."""
    ends = (found.end() for found in _OPAQUE.finditer(statement) if found.lastgroup == "parameter")
    return any(statement[end : end + 1].isalpha() for end in ends)


def is_pgsubs(statement: str) -> bool:
    return bool(_OF_PGSUB.search(statement))


def with_values(statement: str, values: Mapping[str, str]) -> str:
    """Put SQL in place of the parameters, which `values` has under names such as $1."""
    return _OPAQUE.sub(lambda found: values.get(found[0], found[0]), statement)


def values_in(statement: str) -> set[str]:
    """The literals, as a server's message would quote them."""
    found = [each for each in _OPAQUE.finditer(statement) if each.lastgroup in ("string", "number")]
    inner = (re.sub(r"^[\w&]*'|'$|^\$\w*\$|\$\w*\$$", "", each[0]).replace("''", "'") for each in found)
    return {*(each[0] for each in found), *inner} - {""}


def mended(recorded: str) -> str:
    """pg_stat_statements also puts a parameter where the grammar takes only a constant. Make that parse again."""
    statement = _EXTRACTED_FIELD.sub(r"\1'epoch'", _TYPED_CONSTANT.sub(r"\2::\1", recorded))
    in_order = sorted(parameters(statement), key=lambda name: int(name[1:]))
    return with_values(statement, {name: f"${number}" for number, name in enumerate(in_order, 1)})


def _clauses(statement: str) -> list[tuple[int, str, int]]:
    """The clauses that order or cut rows: each one's depth in parentheses, its first word and its place."""
    depth = 0
    clauses = []
    for found in _CLAUSES.finditer(_blanked(statement)):
        if found[0] in "()":
            depth += 1 if found[0] == "(" else -1
        else:
            clauses.append((depth, found[0].split()[0].lower(), found.start()))
    return clauses


def is_ordered(query: str) -> bool:
    return any((depth, word) == (0, "order") for depth, word, _ in _clauses(query))


def picks_rows(statement: str, *, in_subquery: bool = False) -> bool:
    """Whether a LIMIT, an OFFSET or a DISTINCT ON chooses among rows."""
    return any(word != "order" and depth >= in_subquery for depth, word, _ in _clauses(statement))


def without_ties(query: str, columns: int) -> str:
    """The query with its result's columns as further sort keys, so that its rows and their order are defined."""
    places = {word: at for depth, word, at in reversed(_clauses(query)) if depth == 0}
    if not (places and columns):
        return query
    end = min((places[word] for word in ("limit", "offset", "fetch") if word in places), default=len(query))
    keys = ", ".join(str(number) for number in range(1, columns + 1))
    return f"{query[:end]}\n{',' if 'order' in places else 'ORDER BY'} {keys} {query[end:]}"
