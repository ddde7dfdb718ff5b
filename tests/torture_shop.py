"""The application of the cutover's torture: its schema, its clients with their own logs, and what judges by those."""

import itertools
import random
import re
import subprocess
import threading
import time
from collections import Counter
from contextlib import suppress
from typing import NamedTuple

import psycopg
from lab import until
from torture import Violation

# Whatever a selection may leave out is here: the table stay with its function, the column iban, and tenant 0.
SHOP = """
CREATE TABLE sale (id serial PRIMARY KEY, mark int UNIQUE);
CREATE TABLE event (mark int PRIMARY KEY) PARTITION BY LIST (mark); CREATE TABLE event_0 PARTITION OF event FOR VALUES IN (0);
CREATE TABLE probe (id int PRIMARY KEY); CREATE SEQUENCE ticket; SELECT lo_from_bytea(4242, 'logo');
CREATE TABLE customer (tenant int, id int, visits int DEFAULT 0, iban text, PRIMARY KEY (tenant, id));
INSERT INTO customer SELECT n % 2, n, 0, 'NO' || n FROM generate_series(1, 10) n;
CREATE FUNCTION vat() RETURNS int LANGUAGE sql AS 'SELECT 19'; CREATE TABLE stay (mark int PRIMARY KEY, vat int DEFAULT vat())"""
PUBLICATIONS = {
    "all": "FOR ALL TABLES",
    "tables": "FOR TABLE sale, event, probe, customer",
    "rows": "FOR TABLE sale, event, probe, customer WHERE (tenant = 1)",
    "columns": "FOR TABLE sale, event, probe, customer (tenant, id, visits)",
}
# Each leaves its number where MARKS finds it.
WRITES = [
    "INSERT INTO sale (mark) VALUES ({0})",
    "INSERT INTO sale (mark) SELECT {0} FROM pg_sleep(0.05)",
    "UPDATE customer SET visits = visits + 1 WHERE id = 1; INSERT INTO sale (mark) VALUES ({0})",
]
# Only the move of a whole database closes these.
WHOLE_WRITES = ["SELECT lo_from_bytea(1000000 + {0}, 'receipt')", "SELECT nextval('ticket')"]
SCHEMA_CHANGES = [
    "CREATE TABLE event_{0} PARTITION OF event FOR VALUES IN ({0}); INSERT INTO event VALUES ({0})",
    "CREATE INDEX sale_{0} ON sale (mark, id); INSERT INTO sale (mark) VALUES ({0})",
    "ALTER TABLE sale DISABLE TRIGGER USER; INSERT INTO sale (mark) VALUES ({0}); ALTER TABLE sale ENABLE TRIGGER USER",
]
MARKS = """SELECT mark FROM sale UNION ALL SELECT mark FROM event
           UNION ALL SELECT oid::int - 1000000 FROM pg_largeobject_metadata"""
UNSELECTED = {
    "all": "SELECT",
    "tables": "SELECT vat()",
    "rows": "SELECT vat(), array_agg(customer::text ORDER BY id) FROM customer WHERE tenant = 0",
    "columns": "SELECT vat(), array_agg(iban ORDER BY id) FROM customer",
}


class Acknowledged(NamedTuple):
    number: int
    ticket: int | None
    port: int  # of the server
    began: float
    ended: float


def takes_writes(db):
    try:
        db.sql("DELETE FROM probe", user="app")
    except (psycopg.errors.ReadOnlySqlTransaction, psycopg.OperationalError):
        return False
    return True


class Client:
    """It writes until it is stopped. After an error it notes that, and connects again."""

    def __init__(self, conninfo, statements, numbers):
        self.conninfo, self.statements, self.numbers = conninfo, statements, numbers
        self.log, self.errors = [], []
        self.over = threading.Event()
        self.thread = threading.Thread(target=self.work, daemon=True)

    def write(self, conn, statement):
        number, began = next(self.numbers), time.monotonic()
        cursor = conn.execute(f"SELECT inet_server_port(); {statement.format(number)}")
        (port,) = cursor.fetchone()
        ticket = cursor.nextset() and cursor.fetchone()[0] if "nextval" in statement else None
        self.log.append(Acknowledged(number, ticket, port, began, time.monotonic()))

    def work(self):
        while not self.over.wait(0.05):
            try:
                with psycopg.connect(self.conninfo, autocommit=True, prepare_threshold=None) as conn:
                    while not self.over.wait(0.05):
                        with suppress(*([] if self.minds_the_fence else [psycopg.errors.ReadOnlySqlTransaction])):
                            self.write(conn, random.choice(self.statements))
            except psycopg.Error as error:
                self.errors.append(error)

    def start(self, *, minds_the_fence):
        self.minds_the_fence = minds_the_fence
        self.thread.start()
        return self

    def stop(self):
        self.over.set()
        self.thread.join(30)

    def more(self, seconds=30):
        goal = len(self.log) + 2
        try:
            until(lambda: len(self.log) >= goal, "further writes", seconds)
        except TimeoutError:
            raise Violation(f"a client cannot write: {self.errors[-1:]}") from None


class Shop:
    """One database's clients: one that stays on each server that has been live, one of the pooler, one of what stays."""

    def __init__(self, db, selection, pooler):
        self.first = self.home = db
        self.selection = selection
        self.numbers = itertools.count(1)
        self.writes = WRITES * 2 + WHOLE_WRITES * (selection == "all")
        self.unselected = db.rows(UNSELECTED[selection])
        self.direct = self.client(db.server.conninfo(db.name, "app"), self.writes, minds_the_fence=False)
        self.migrations = Client("", [], self.numbers)
        self.clients = [self.direct, self.migrations]
        self.pooled = self.staying = None
        if pooler:
            self.pooled = self.client(pooler.conninfo(db.name, "app"), self.writes)
            self.clients.append(self.pooled)
        if selection != "all":
            self.staying = self.client(self.direct.conninfo, ["INSERT INTO stay VALUES ({0})"])
        self.excused = set()
        self.idle = db.connect("app")  # a session from before the cutover, which waits until that is done
        self.stay_began = time.monotonic()

    def client(self, conninfo, statements, *, minds_the_fence=True):
        return Client(conninfo, statements, self.numbers).start(minds_the_fence=minds_the_fence)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.idle.close()
        running = [each for each in (*self.clients, self.staying) if each and each.thread.is_alive()]
        for client in running:
            client.over.set()
        for client in running:
            client.thread.join(1)

    def excuse_errors(self, *, all_clients):
        self.excused |= {self.pooled, self.staying} if all_clients else {self.pooled}

    def require_pooled_writes(self, seconds):
        self.pooled.more(seconds)

    def change_schema(self, chance):
        with suppress(psycopg.Error), self.home.connect("app") as conn:
            conn.execute("SET lock_timeout = '1s'")
            self.migrations.write(conn, chance.choice(SCHEMA_CHANGES))

    def use_both(self, entered):
        """Between a cutover and its rollback, what has stayed gets a newer function."""
        if self.selection != "all":
            self.first.sql("CREATE OR REPLACE FUNCTION vat() RETURNS int LANGUAGE sql AS 'SELECT 21'", user="app")
            self.unselected = [(21, *self.unselected[0][1:])]
        self.first.on(entered).sql("UPDATE customer SET visits = visits + 1", user="app")

    def move(self, left, entered):
        """The command has said done. The client of the server that is left stays there, and is refused."""
        old, self.home = self.home, self.first.on(entered)
        if takes_writes(old) or not takes_writes(self.home):
            raise Violation("after done, the wrong database takes writes")
        with self.idle, suppress(psycopg.Error):
            for statement in WHOLE_WRITES[::-1] if self.selection == "all" else ():
                self.migrations.write(self.idle, statement)
        self.idle = self.home.connect("app")
        self.migrations.write(self.idle, WHOLE_WRITES[1] if self.selection == "all" else WRITES[0])
        forgotten = self.direct
        self.direct = self.client(entered.conninfo(old.name, "app"), self.writes, minds_the_fence=False)
        self.clients.append(self.direct)
        for client in filter(None, (self.direct, self.pooled)):
            client.more()
        forgotten.stop()
        self.require_one_writer(left.port, entered.port)
        self.require_all_in(self.home)
        self.require_same_schema(old, self.home)

    def acknowledged(self):
        return [each for client in self.clients for each in list(client.log)]

    def require_one_writer(self, left, entered):
        """Once the database that is entered has acknowledged a write, the other acknowledges none that begins later."""
        recent = [each for each in self.acknowledged() if each.began > self.stay_began]
        first = min(each.ended for each in recent if each.port == entered)
        if late := [each for each in recent if each.port == left and each.began > first]:
            raise Violation(f"both databases have acknowledged writes: {late[0]}")
        self.stay_began = time.monotonic()

    def require_all_in(self, db):
        log = self.acknowledged()
        if lost := {each.number for each in log if each.ticket is None} - set(db.column(MARKS)):
            raise Violation(f"acknowledged, and not in {db.name}: {[each for each in log if each.number in lost]}")
        if twice := [ticket for ticket, count in Counter(each.ticket for each in log).items() if ticket and count > 1]:
            raise Violation(f"these numbers have been handed out twice: {twice}")

    def require_same_schema(self, old, new):
        tables = [] if self.selection == "all" else ["-t", "(sale|event*|probe|customer)"]

        def definitions(db):
            command = [new.server.bin / "pg_dump", "-s", "-N", "pgsub*", "--no-publications", "--no-subscriptions"]
            dump = subprocess.check_output([*command, *tables, db.conninfo], text=True)
            noise = re.compile(r"--|\\|$|.*pgsub_|.* FUNCTION pg_catalog\.lo")
            return Counter(line for line in dump.splitlines() if not noise.match(line))

        if (here := definitions(old)) != (there := definitions(new)):
            raise Violation(
                f"pg_dump finds {list(here - there)} only where it was, and {list(there - here)} where it is"
            )

    def judge(self, live):
        """Returns the number of acknowledged writes."""
        for client in filter(None, (self.pooled, self.staying)):
            client.more()
            if client.errors and client not in self.excused:
                raise Violation(f"a client has seen: {client.errors[0]!r}")
        self.require_all_in(self.first.on(live))
        if (found := self.first.rows(UNSELECTED[self.selection])) != self.unselected:
            raise Violation(f"what was not selected has changed from {self.unselected} to {found}")
        if self.staying and {each.number for each in list(self.staying.log)} - set(self.first.column("TABLE stay")):
            raise Violation("the table that stays has lost rows")
        return len(self.acknowledged()) + (len(self.staying.log) if self.staying else 0)
