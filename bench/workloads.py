"""What is measured. All data is a function of row numbers, so every run and every peer gets the same."""

import re
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Backlog:
    title: str
    schema: str  # with the first rows, on both sides
    transaction: str  # number n of the backlog
    count: int
    bare: str | None = None  # the same net effect, written on the target alone
    goal: float | None = None
    round_trip: float = 0.0  # between pgsub and the target
    target_only: str = ""
    before_check: str = ""  # gives the target's tables the source's shape, so that they can be compared
    peers: bool = True
    slow_disk: bool = False  # under the target, which then has 128 MB of shared buffers
    writers: tuple[int, ...] = (1,)  # pgsub competes once with each
    options: tuple[str, ...] = ()  # of pgsub's subscription


@dataclass(frozen=True)
class Copy:
    title: str
    schema: str
    rows: str
    indexes: str = ""
    goal: float | None = None
    floor_table: str | None = None


def pick(salt: int, among: int) -> str:
    return f"(1 + abs(hashint8(n * 8 + {salt})::int8) % {among})::int"


def items(rows: int) -> str:
    return f"""CREATE TABLE items (id int PRIMARY KEY, n int NOT NULL, note text);
               INSERT INTO items SELECT n, 0, md5(n::text) FROM generate_series(1, {rows}) n"""


def tpcb(count: int, **more: object) -> Backlog:
    account, teller, branch, delta = pick(0, 1_000_000), pick(1, 100), pick(2, 10), pick(3, 10_000)
    moves = {"accounts": account, "tellers": teller, "branches": branch}
    history = f"INSERT INTO history SELECT {teller}, {branch}, {account}, {delta}, '2030-01-01'"
    every = f"FROM generate_series(1, {count}) n"
    return Backlog(
        f"backlog of {count:,} TPC-B transactions, scale 10",
        """CREATE TABLE accounts (id int PRIMARY KEY, branch int, balance int, filler char(84));
           CREATE TABLE tellers (id int PRIMARY KEY, branch int, balance int, filler char(84));
           CREATE TABLE branches (id int PRIMARY KEY, balance int, filler char(88));
           CREATE TABLE history (teller int, branch int, account int, delta int, at timestamp, filler char(22));
           ALTER TABLE history REPLICA IDENTITY FULL;
           INSERT INTO accounts SELECT n, n / 100000, 0, '' FROM generate_series(1, 1000000) n;
           INSERT INTO tellers SELECT n, n / 10, 0 FROM generate_series(1, 100) n;
           INSERT INTO branches SELECT n, 0 FROM generate_series(1, 10) n""",
        "".join(
            f"UPDATE {table} SET balance = balance + {delta} - 5000 WHERE id = {key};" for table, key in moves.items()
        )
        + history,
        count,
        "".join(
            f"""UPDATE {table} t SET balance = balance + u.delta
                FROM (SELECT {key} AS id, sum({delta} - 5000) AS delta {every} GROUP BY 1) u WHERE t.id = u.id;"""
            for table, key in moves.items()
        )
        + f"{history} {every}",
        **more,
    )


EVENTS = "CREATE TABLE events (id bigint, account int, at timestamptz, amount numeric(10, 2), token uuid, note text)"
EVENT_KEY = "ALTER TABLE events ADD PRIMARY KEY (id)"


def insert_events(first: object, last: object, key: str = "n") -> str:
    """Every value but the key is spread at random."""
    return f"""INSERT INTO events SELECT {key}, {pick(0, 100_000)},
               timestamptz '2030-01-01' + {pick(1, 30_000_000)} * interval '1 s', {pick(2, 100_000)} / 100.0,
               md5(n::text)::uuid, md5((-n)::text) FROM generate_series({first}, ({last})::int8) n"""


def inserts(count: int, **more: object) -> Backlog:
    transaction = f"DECLARE last int8 := n * 100; BEGIN {by_row(insert_events('last - 99', 'last'))}; END"
    title = f"{count * 100:,} inserts of six columns, 100 a transaction"
    return Backlog(title, f"{EVENTS}; {EVENT_KEY}", transaction, count, insert_events(1, count * 100), **more)


def by_row(statement: str) -> str:
    """In a backlog `n` is the transaction's number, so a statement's own `n` needs another name."""
    return re.sub(r"\bn\b", "g", statement)


def one_update(rows: int, **more: object) -> Backlog:
    update = "UPDATE items SET n = items.n + 1"
    return Backlog(f"one update of {rows:,} rows", items(rows), update, 1, update, **more)


def one_insert(rows: int) -> Backlog:
    return Backlog(
        f"one insert of {rows:,} rows",
        items(0),
        f"INSERT INTO items SELECT generate_series(1, {rows}), 0",
        1,
        peers=False,
    )


def events(rows: int, title: str, indexes: str = "", goal: float | None = None) -> Copy:
    title = f"empty target to ready: {rows:,} rows of six columns, {title}"
    return Copy(title, EVENTS, insert_events(1, rows), f"{EVENT_KEY}; {indexes}", goal, "events")


def each_table(count: int, statement: str, first: int = 1) -> str:
    return (
        f"DO $$ BEGIN FOR t IN {first}..{first + count - 1} LOOP EXECUTE format($f${statement}$f$, t); END LOOP; END $$"
    )


SMALL_TABLE = "CREATE TABLE t%s (id int PRIMARY KEY, n int, note text)"
SMALL_ROWS = "INSERT INTO t%s SELECT n, n, md5(n::text) FROM generate_series(1, {}) n"
RANDOM_UPDATE = f"UPDATE items SET n = items.n + 1 WHERE id = {pick(0, 1_000_000)}"
REPLICA_TRIGGER = """CREATE FUNCTION nothing() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';
                     CREATE TRIGGER nothing AFTER UPDATE ON items FOR EACH ROW EXECUTE FUNCTION nothing();
                     ALTER TABLE items ENABLE REPLICA TRIGGER nothing"""

SHUFFLED = f"""CREATE TABLE items (id int, n int NOT NULL, account int, note text);
    INSERT INTO items SELECT n, 0, {pick(0, 1_000_000)}, rpad(md5(n::text), 200, '.')
    FROM generate_series(1, 2000000::int8) n ORDER BY hashint8(n), n;
    ALTER TABLE items ADD PRIMARY KEY (id); CREATE INDEX ON items (account)"""
RANDOM_KEY = "hashint8extended(n, 0)"
WIDE = ", ".join(f"c{number} int DEFAULT {number}" for number in range(1600))

PARTITIONS = f"""ALTER TABLE items RENAME TO whole; CREATE TABLE items (LIKE whole) PARTITION BY HASH (id);
    {each_table(200, "CREATE TABLE items%s PARTITION OF items FOR VALUES WITH (MODULUS 200, REMAINDER %1$s)", 0)};
    INSERT INTO items TABLE whole; DROP TABLE whole;
    ALTER TABLE items ADD PRIMARY KEY (id); CREATE INDEX ON items (account)"""
OWNERS_CHECK = """CREATE FUNCTION is_fine(int) RETURNS bool IMMUTABLE LANGUAGE plpgsql AS 'BEGIN RETURN $1 >= 0; END';
    ALTER TABLE items ADD CHECK (is_fine(n)); CREATE ROLE application; ALTER TABLE items OWNER TO application"""
DISK_UPDATES = Backlog(
    "30,000 random updates into 2,000,000 shuffled rows with two indexes, on a slow disk",
    SHUFFLED,
    f"UPDATE items SET n = items.n + 1 WHERE id = {pick(1, 2_000_000)}",
    30_000,
    goal=8,
    slow_disk=True,
)
LARGE_VALUES = Backlog(
    "10,000 inserts of 100 kB values",
    items(0) + "; ALTER TABLE items ALTER note SET STORAGE EXTERNAL",
    "INSERT INTO items VALUES (n, 0, repeat(md5(n::text), 3200))",
    10_000,
    goal=1,
)
# While a backend sleeps it needs no core, so more writers can work at once than the machine has cores.
WAITING_WRITES = """CREATE FUNCTION wait() RETURNS bool LANGUAGE sql AS 'SELECT pg_sleep(0.001) IS NOT NULL';
                    ALTER TABLE orders ADD CHECK (wait()) NOT VALID"""


def many_indexes(count: int, remark: str = "", **more: object) -> Backlog:
    btrees = ("customer", "status, updated", "updated", "created", "amount", "token")
    return Backlog(
        f"{count:,} random updates of two indexed columns in 1,000,000 rows with seven B-trees and a GIN index{remark}",
        f"""CREATE TABLE orders (id int8, customer int, status int, created timestamptz, updated timestamptz,
                                 amount numeric(10, 2), token uuid, tags int[]);
            INSERT INTO orders SELECT n, {pick(0, 100_000)}, {pick(1, 10)}, at, at, {pick(2, 100_000)} / 100.0,
                                      md5(n::text)::uuid, ARRAY[{pick(3, 1000)}, {pick(4, 1000)}]
            FROM generate_series(1, 1000000::int8) n,
                 LATERAL (SELECT timestamptz '2030-01-01' + n * interval '1 s' AS at) t;
            ALTER TABLE orders ADD PRIMARY KEY (id); CREATE INDEX ON orders USING gin (tags);
            {"; ".join(f"CREATE INDEX ON orders ({columns})" for columns in btrees)}""",
        f"""UPDATE orders SET status = {pick(5, 10)}, updated = timestamptz '2031-01-01' + n * interval '1 s'
            WHERE id = {pick(6, 1_000_000)}""",
        count,
        **more,
    )


MAIN: dict[str, Backlog | Copy] = {
    "disk-updates": DISK_UPDATES,
    "disk-partitions": replace(
        DISK_UPDATES, title=f"{DISK_UPDATES.title}, in 200 partitions", schema=f"{SHUFFLED}; {PARTITIONS}", goal=5
    ),
    "disk-root": replace(
        DISK_UPDATES,
        title=f"{DISK_UPDATES.title}, in 200 partitions that only the target has",
        target_only=PARTITIONS,
        before_check="CREATE TABLE whole AS TABLE items; DROP TABLE items; ALTER TABLE whole RENAME TO items",
        goal=5,
    ),
    "disk-owner": replace(
        DISK_UPDATES, title=f"{DISK_UPDATES.title}, written as the table's owner", target_only=OWNERS_CHECK, goal=5
    ),
    "disk-inserts": Backlog(
        "30,000 inserts with random keys into 4,000,000 rows with two indexes, on a slow disk",
        f"{EVENTS}; {insert_events(1, 4_000_000, RANDOM_KEY)}; {EVENT_KEY}; CREATE INDEX ON events (token)",
        f"DECLARE one int8 := n + 4000000; BEGIN {by_row(insert_events('one', 'one', RANDOM_KEY))}; END",
        30_000,
        goal=3,
        slow_disk=True,
    ),
    "tpcb": tpcb(200_000, goal=2.5),
    "updates": Backlog(
        "400,000 one-row updates, random over 1,000,000 rows",
        items(1_000_000),
        RANDOM_UPDATE,
        400_000,
        f"""UPDATE items t SET n = t.n + u.times FROM (SELECT {pick(0, 1_000_000)} AS id, count(*) AS times
            FROM generate_series(1, 400000) n GROUP BY 1) u WHERE t.id = u.id""",
        goal=2.2,
    ),
    "inserts": inserts(15_000, goal=2),
    "one-update": one_update(1_000_000, goal=1.5),
    "trigger": Backlog(
        "400,000 one-row updates, with a replica trigger",
        items(1_000_000),
        RANDOM_UPDATE,
        400_000,
        goal=1,
        target_only=REPLICA_TRIGGER,
    ),
    "key-changes": Backlog(
        "400,000 one-row updates, of which one in ten changes the key",
        items(1_000_000),
        f"""UPDATE items SET n = items.n + 1, id = CASE n % 10 WHEN 0 THEN 1000000 + n ELSE id END
            WHERE id = {pick(0, 1_000_000)}""",
        400_000,
        goal=1.2,
    ),
    "large-values": LARGE_VALUES,
    "large-values-2": replace(LARGE_VALUES, writers=(2,), goal=1.15),
    "one-update-2": one_update(1_000_000, writers=(2,), goal=1.8),
    "many-indexes": many_indexes(200_000, writers=(1, 2), goal=1.55),
    "waiting-writes": many_indexes(
        30_000, ", where each write waits 1 ms", target_only=WAITING_WRITES, peers=False, writers=(1, 8), goal=5
    ),
    "copy": events(3_000_000, "primary key only", goal=2),
    "copy-indexes": events(
        3_000_000, "three indexes", "CREATE INDEX ON events (account, at); CREATE INDEX ON events (token)", 4.5
    ),
    "small-tables": Copy(
        "empty target to ready: 500 tables of 200 rows",
        each_table(500, SMALL_TABLE),
        each_table(500, SMALL_ROWS.format(200)),
        goal=5,
    ),
}

CLIFFS: dict[str, Backlog | Copy] = {
    "far": tpcb(200_000, round_trip=0.02),
    "far-trigger": Backlog(
        "100,000 one-row updates, with a replica trigger",
        *(items(1_000_000), RANDOM_UPDATE, 100_000),
        round_trip=0.02,
        target_only=REPLICA_TRIGGER,
    ),
    "origin-none": Backlog(
        "400,000 one-row updates, with --origin none",
        *(items(1_000_000), RANDOM_UPDATE, 400_000),
        options=("--origin", "none"),
    ),
    "keyless": Backlog(
        "2,000 one-row updates over 100,000 rows, FULL and no key",
        items(100_000) + "; ALTER TABLE items DROP CONSTRAINT items_pkey, REPLICA IDENTITY FULL",
        "UPDATE items SET n = items.n + 1 WHERE ctid = format('(%s,%s)', n % 800, 1 + n / 800)::tid",
        2000,
    ),
    "many-tables": Backlog(
        "200,000 one-row updates over 200 tables",
        f"{each_table(200, SMALL_TABLE)}; {each_table(200, SMALL_ROWS.format(5000))}",
        f"EXECUTE format('UPDATE t%s SET n = n + 1 WHERE id = %s', {pick(0, 200)}, {pick(1, 5000)})",
        200_000,
    ),
    "wide": Backlog(
        "two changes to a table of 1,600 columns, FULL and no key",
        f"CREATE TABLE wide ({WIDE}); ALTER TABLE wide REPLICA IDENTITY FULL; INSERT INTO wide (c0) VALUES (1), (2)",
        "UPDATE wide SET c1 = 0 WHERE c0 = 1; DELETE FROM wide WHERE c0 = 2",
        1,
    ),
    "inserts-x10": inserts(150_000),
    "copy-x10": events(30_000_000, "primary key only"),
    "memory-tenth": one_insert(500_000),
    "memory": one_insert(5_000_000),
}
