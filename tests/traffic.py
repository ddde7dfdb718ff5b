"""An application that remembers which of its writes were acknowledged."""

import threading
import time

import psycopg
from lab import until

SALE = "CREATE TABLE sale (id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, mark uuid NOT NULL);"


class Sales:
    """Inserts into SALE until the block ends. After an error it notes that, and connects again."""

    def __init__(self, conninfo):
        self.conninfo = conninfo
        self.acknowledged, self.errors = [], []
        self.over = threading.Event()
        self.thread = threading.Thread(target=self.write, daemon=True)

    def write(self):
        statement = "INSERT INTO sale (mark) VALUES (md5(%s)::uuid) RETURNING mark"
        while not self.over.wait(0.05):
            try:
                with psycopg.connect(self.conninfo, autocommit=True, prepare_threshold=None) as conn:
                    while not self.over.wait(0.01):
                        self.acknowledged += conn.execute(statement, [f"{id(self)} {time.time_ns()}"]).fetchone()
            except psycopg.Error as error:
                self.errors.append(error)

    def more(self, seconds=60):
        """Returns once a few further writes are acknowledged."""
        goal = len(self.acknowledged) + 5
        until(lambda: len(self.acknowledged) >= goal, "further writes", seconds)

    def missing_in(self, db):
        noted = set(self.acknowledged)
        return noted - set(db.column("SELECT mark FROM sale"))

    def __enter__(self):
        self.thread.start()
        self.more()
        return self

    def __exit__(self, *_):
        self.over.set()
        self.thread.join(10)
