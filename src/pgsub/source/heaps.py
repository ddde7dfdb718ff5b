"""What a table's rows tell of its past, where the catalog cannot.

TRUNCATE, a rewrite by ALTER TABLE, VACUUM FULL and CLUSTER all give a table a new file. Only the last two leave each
row the xid of the transaction that wrote it. Each question reads a few pages, and gets the cautious answer if the table
cannot be read at once.
"""

from pgsub.core.errors import Error
from pgsub.pg.sessions import Session
from pgsub.pg.versions import with_ancestors

_SAMPLE = 10_000  # rows
_XIDS = 2**32


def _ask(source: Session, label: str, question: str, *params: object) -> bool:
    """Evaluate a boolean expression over `sample`, the table's first rows. Returns False if they cannot be read."""
    try:
        with source.atomic():
            source.set_local(lock_timeout="200ms", synchronize_seqscans="off")
            sample = f"WITH sample (written_by, command) AS (SELECT xmin, cmin FROM ONLY {label} LIMIT {_SAMPLE})"
            return bool(source.value(f"{sample} SELECT {question}", *params))
    except Error:
        if source.lost:
            raise
        return False


def has_row_from_before(source: Session, label: str, horizon: int) -> bool:
    """Return whether a row is older than an xid. If so, no TRUNCATE or ALTER TABLE has rewritten the table since."""
    question = """txid_snapshot_xmax(txid_current_snapshot()) - $1::int8 < 2e9
                  AND EXISTS (SELECT FROM sample WHERE age(written_by) > age($2::text::xid))"""
    return _ask(source, label, question, horizon, str(horizon % _XIDS))


def joined_empty(source: Session, label: str, relid: int) -> bool:
    """Whether a new partition has brought no rows along. It is empty still, or was in its tree before it had any."""
    question = f"""NOT EXISTS (TABLE sample) OR NOT EXISTS (
        SELECT FROM pg_inherits i, pg_type t
        WHERE inhrelid = ANY ({with_ancestors("$1")}) AND typrelid = $1::oid AND (
            age(i.xmin) BETWEEN 0 AND age(t.xmin) - 1 OR EXISTS (
                SELECT FROM sample WHERE written_by = i.xmin AND command::text::int8 < i.cmin::text::int8)))"""
    return _ask(source, label, question, relid)


def last_written_by(source: Session, relid: int) -> int:
    """The xid that has last written a table's row in pg_class, as whatever gives it a new file does."""
    return int(source.value("SELECT xmin::text::int8 FROM pg_class WHERE oid = $1::oid", relid) or 0)
