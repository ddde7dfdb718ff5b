"""What `check` says of integer keys: how full they are, and what --widen-keys changes."""

from collections.abc import Iterator, Sequence

from pgsub.core.codes import Code
from pgsub.core.findings import Finding, warning
from pgsub.model.reading import read_tables
from pgsub.model.widths import BIGINT, LARGEST
from pgsub.move.unstreamed.sequence_values import Watcher
from pgsub.pg.sessions import Session
from pgsub.source.keys import Key, Keys
from pgsub.state.store import Rel, Subscription
from pgsub.subscription.planning.narrow_keys import moving_tables

_NEARLY_FULL = 0.75
_VIEWS = """
    WITH RECURSIVE over (key, relid, number) AS (
        SELECT * FROM unnest($1::oid[], $2::oid[], $3::int4[])
        UNION SELECT key, ev_class, NULL FROM over
        JOIN pg_depend ON (refclassid, refobjid) = ('pg_class'::regclass, relid) AND (number = refobjsubid) IS NOT FALSE
        JOIN pg_rewrite r ON (classid, objid) = (r.tableoid, r.oid) AND ev_type = '1')
    SELECT key, array_agg(relid::regclass::text ORDER BY relid::regclass::text) AS views
    FROM over WHERE number IS NULL GROUP BY 1"""


def findings(source: Session, subscription: Subscription, rels: Sequence[Rel]) -> Iterator[Finding]:
    """With --widen-keys, say what becomes of each narrow key. Without it, warn of those that are nearly full."""
    if subscription.reverses:
        return
    keys = Keys(source, read_tables(source))
    moving = moving_tables(rels)
    narrow = {key.oid: {place for place in key.columns & keys.narrow if place[0] in moving} for key in keys.all}
    listed = [
        key
        for key in keys.all
        if narrow[key.oid] or (key.type != BIGINT and any(relid in moving for relid, _ in key.drawing))
    ]
    shares = _shares(source, keys, listed)
    listed.sort(key=lambda key: -shares.get(key.oid, 0))
    if not subscription.definition.widen_keys:
        for key in (key for key in listed if shares.get(key.oid, 0) >= _NEARLY_FULL):
            yield warning(Code.KEYS, _fullness(keys, key, shares), "--widen-keys makes it bigint on the target.")
        return
    changing = {oid: places - keys.unalterable.keys() for oid, places in narrow.items()}
    used = [(oid, place[0], keys.columns[place].attnum) for oid, places in changing.items() for place in places]
    views = dict(source.rows(_VIEWS, *map(list, zip(*used, strict=True)))) if used else {}
    for key in listed:
        stays = key.type == BIGINT or (key.is_identity and key.drawing[0] in keys.unalterable)
        parts = {"columns": keys.labels(changing[key.oid]), "sequence": [] if stays else [key.label]}
        parts["views"] = views.get(key.oid, [])
        changes = "; ".join(f"{kind} {', '.join(names)}" for kind, names in parts.items() if names)
        yield warning(Code.KEYS, f"{_fullness(keys, key, shares)}. Widened on the target: {changes or 'nothing'}")


def _shares(source: Session, keys: Keys, listed: list[Key]) -> dict[int, float]:
    """How much of each key is used up: of its sequence, or of the narrowest column that can still hold its values."""
    watcher = Watcher(source, {key.oid: key.label for key in listed if key.readable})
    watcher.look(thoroughly=True)
    shares = {}
    for key in (key for key in listed if key.oid in watcher.states):
        sign = 1 if key.ascending else -1
        value = sign * watcher.states[key.oid].last_value
        limits = [sign * key.bound, *(LARGEST[keys.type_of(place)] for place in key.drawing)]
        limits += [limit for place in key.columns if (limit := LARGEST[keys.type_of(place)]) >= value]
        shares[key.oid] = max(0, value) / max(1, min(limits))
    return shares


def _fullness(keys: Keys, key: Key, shares: dict[int, float]) -> str:
    name = min(keys.labels(key.drawing) or [keys.label_of(key.drawing[0])])
    if key.oid not in shares:
        return f"the key {name} draws from a sequence that the role cannot read"
    return f"the key {name} is {int(100 * shares[key.oid])}% full"
