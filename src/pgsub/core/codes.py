"""The kinds of finding. Programs and --accept go by these codes, so none is ever renamed. docs/findings.md has each."""

from collections.abc import Sequence
from enum import StrEnum, auto

from pgsub.core.errors import Usage


class Code(StrEnum):
    # Rows could be lost or be wrong, or pgsub cannot do its work.
    CAPACITY = auto()
    CARRIED_SLOT = auto()
    CIRCLE = auto()
    COLUMN = auto()
    CURRENCY = auto()
    DECODING = auto()
    DRIFT = auto()
    FENCE = auto()
    LARGE_OBJECT = auto()
    LOGIN_TRIGGER = auto()
    MISSING_SEQUENCE = auto()
    OWNERS_CODE = auto()
    PRIVILEGE = auto()
    PUBLICATION = auto()
    REPLICA_IDENTITY = auto()
    REVERSE = auto()
    ROWS_DIFFER = auto()
    SEQUENCE = auto()
    SERVER = auto()
    START = auto()
    SYNCHRONOUS_STANDBY = auto()
    TARGET_ROWS = auto()
    TARGET_TABLE = auto()
    TENANT = auto()
    UNSUBSCRIBED = auto()
    VERSION = auto()

    # The application would fail, get other answers or have other access. These can be accepted.
    ANSWER = auto()
    COLLATION_VERSION = auto()
    CREATEROLE = auto()
    CROSSING_KEY = auto()
    DATABASE_LEFT_OUT = auto()
    EXTENSION_DATA = auto()
    FUNCTION_BODY = auto()
    LARGE_OBJECT_ACCESS = auto()
    LOCALE = auto()
    LOGIN = auto()
    MEMBERSHIP = auto()
    MISSING_ROLE = auto()
    NARROW_KEY = auto()
    OLD_SERVER = auto()
    OPEN_LARGE_OBJECTS = auto()
    OWNER = auto()
    PASSWORD = auto()
    READ_ONLY = auto()
    ROLE = auto()
    SCHEMA = auto()
    SERVER_OBJECT = auto()
    SETTING = auto()
    STATEMENT = auto()
    UNLOGGED_ROWS = auto()
    VALUES_LEFT_OUT = auto()
    WAL_ARCHIVE = auto()

    # These are only ever warnings.
    AT_CUTOVER = auto()
    ENCODING = auto()
    EVENT_TRIGGERS = auto()
    KEYS = auto()
    LEFT_OUT = auto()
    LONG_SNAPSHOT = auto()
    MONITORING = auto()
    NO_MATCH = auto()
    OPEN_SESSIONS = auto()
    PLAN = auto()
    POOLER = auto()
    PUBLIC_SCHEMA = auto()
    RESULT_TYPE = auto()
    SLOT_LEFT_BEHIND = auto()
    SLOW = auto()
    STALE_VIEW = auto()
    TIDYING = auto()
    TUNING = auto()
    WAL_RETENTION = auto()
    WIDER_ACCESS = auto()


_ALL = list(Code)
_FIRM = frozenset(_ALL[: _ALL.index(Code.ANSWER)])
DIFFERENCES = frozenset(_ALL[: _ALL.index(Code.AT_CUTOVER)]) - _FIRM


def accepted(given: Sequence[str], every_difference: bool) -> frozenset[Code]:
    """Read the values of --accept, each of which may be a list."""
    if isinstance(given, str):
        raise Usage("accept takes a list, not one string")
    words = [word.lower().replace("-", "_") for each in given for word in each.replace(",", " ").split()]
    hint = f"These can be accepted: {', '.join(sorted(DIFFERENCES))}"
    for word in words:
        if word not in _ALL:
            raise Usage(f"--accept {word} names no kind of finding", hint=hint)
        if word in _FIRM:
            raise Usage(f"a finding of the kind {word} cannot be accepted", hint=hint)
    return DIFFERENCES if every_difference else DIFFERENCES.intersection(map(Code, words))
