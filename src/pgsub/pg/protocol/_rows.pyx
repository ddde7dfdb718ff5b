# cython: language_level=3, boundscheck=False, wraparound=False
"""The functions of `rows.py`, compiled. That module says what each does, and a property test holds the two equal."""

cimport cython
from cpython.bytes cimport PyBytes_FromStringAndSize
from libc.stdint cimport int64_t, uint32_t, uint64_t, uintptr_t
from libc.stdlib cimport free, qsort, realloc
from libc.string cimport memchr, memcmp, memcpy, memset

import ctypes
import struct
import sys

import psycopg

from pgsub.pg.protocol import rows
from pgsub.pg.protocol.pgoutput import UNCHANGED, damaged

ctypedef const unsigned char* Bytes

cdef enum:
    MAX_COLUMNS = 1664
    XLOGDATA_HEADER = 25


cdef inline uint32_t read32(Bytes p) noexcept nogil:
    return <uint32_t>p[0] << 24 | <uint32_t>p[1] << 16 | <uint32_t>p[2] << 8 | p[3]


cdef inline uint64_t read64(Bytes p) noexcept nogil:
    return <uint64_t>read32(p) << 32 | read32(p + 4)


@cython.final
cdef class Buffer:
    cdef unsigned char* data
    cdef Py_ssize_t size, capacity

    def __dealloc__(self):
        free(self.data)

    cdef int reserve(self, Py_ssize_t more) except -1 nogil:
        cdef void* grown
        if self.size + more > self.capacity:
            grown = realloc(self.data, 2 * self.size + more + 256)
            if grown == NULL:
                with gil:
                    raise MemoryError
            self.data, self.capacity = <unsigned char*>grown, 2 * self.size + more + 256
        return 0

    cdef inline int add(self, const void* data, Py_ssize_t size) except -1 nogil:
        if self.size + size > self.capacity:
            self.reserve(size)
        memcpy(self.data + self.size, data, size)
        self.size += size
        return 0

    cdef inline int add32(self, uint32_t value) except -1 nogil:
        cdef unsigned char[4] big
        big[0], big[1], big[2], big[3] = value >> 24, value >> 16, value >> 8, value
        return self.add(big, 4)

    cdef bytes take(self):
        cdef bytes taken = PyBytes_FromStringAndSize(<char*>self.data, self.size)
        self.size = 0
        return taken


# The very libpq that psycopg has loaded: symbols are looked up through its extension module.
cdef uintptr_t libpq(name) except 0:
    if psycopg.pq.__impl__ == "python":  # It has no such module, and has loaded the system's library.
        library = ctypes.CDLL(psycopg.pq.misc.find_libpq_full_path())
    else:
        library = ctypes.CDLL(sys.modules[psycopg.pq.PGconn.__module__].__file__)
    return ctypes.cast(library[name], ctypes.c_void_p).value


ctypedef int (*GetCopyData)(void*, char**, int) noexcept nogil
ctypedef int (*ConsumeInput)(void*) noexcept nogil
ctypedef void (*FreeMem)(void*) noexcept nogil
ctypedef int (*PutCopyData)(void*, const char*, int) noexcept nogil
ctypedef int (*Flush)(void*) noexcept nogil
cdef PutCopyData PQputCopyData = <PutCopyData>libpq("PQputCopyData")
cdef Flush PQflush = <Flush>libpq("PQflush")
cdef GetCopyData PQgetCopyData = <GetCopyData>libpq("PQgetCopyData")
cdef ConsumeInput PQconsumeInput = <ConsumeInput>libpq("PQconsumeInput")
cdef FreeMem PQfreemem = <FreeMem>libpq("PQfreemem")


def pull(conn, bint framed, Py_ssize_t most, int cut=0):
    cdef void* pgconn = <void*><uintptr_t>conn.pgconn_ptr
    cdef Buffer out = Buffer()
    cdef char* data
    cdef int length = 0, skip
    cdef Py_ssize_t count = 0
    cdef bint just_read = False
    with nogil:
        while out.size < most:
            length = PQgetCopyData(pgconn, &data, 1)
            if length > 0:
                skip = XLOGDATA_HEADER if framed and data[0] == b"w" and length > XLOGDATA_HEADER else min(cut, length)
                if framed:
                    out.add32(length - skip)
                out.add(data + skip, length - skip)
                PQfreemem(data)
                count += 1
            elif length < 0 or just_read:
                break
            elif not PQconsumeInput(pgconn):
                length = -2
                break
            just_read = length == 0
    if length == -2:
        raise psycopg.OperationalError(conn.get_error_message())
    return out.take(), count, length < 0


def push(conn, bytes data):
    cdef void* pgconn = <void*><uintptr_t>conn.pgconn_ptr
    cdef const char* start = data
    cdef int length = len(data), taken = 1, unsent = 0
    with nogil:
        if length:
            taken = PQputCopyData(pgconn, start, length)
        if taken > 0:
            unsent = PQflush(pgconn)
    if taken <= 0 or unsent < 0:
        raise psycopg.OperationalError(conn.get_error_message())
    return unsent != 0


cdef inline Py_ssize_t frame_at(bytes block, Py_ssize_t at) except -1:
    """The length of the message at an offset."""
    cdef Py_ssize_t left = len(block) - at - 4, length
    if at >= 0 and left > 0:
        length = read32(<Bytes>block + at)
        if 0 < length <= left:
            return length
    raise damaged()


def scan(bytes block not None, Py_ssize_t at):
    cdef Py_ssize_t committed = -1, length
    cdef unsigned char kind
    while at < len(block):
        length = frame_at(block, at)
        kind = (<Bytes>block)[at + 4]
        if kind in b"kSEcA":
            break
        at += 4 + length
        if kind == b"C":
            committed = at
    return at, committed


def skip(bytes block not None, Py_ssize_t at, bytes kinds not None):
    cdef Py_ssize_t length
    while at < len(block):
        length = frame_at(block, at)
        if memchr(<Bytes>kinds, (<Bytes>block)[at + 4], len(kinds)) == NULL:
            break
        at += 4 + length
    return at


def unstream(bytes block not None, Py_ssize_t at):
    cdef Buffer out = Buffer()
    cdef Py_ssize_t length
    cdef uint32_t xid = 0
    cdef Bytes p
    while at < len(block):
        length = frame_at(block, at)
        p = <Bytes>block + at + 4
        if p[0] not in b"IUDTRYM":
            break
        if length < 5:
            raise damaged()
        if out.size and read32(p + 1) != xid:
            break
        xid = read32(p + 1)
        out.add32(length - 4)
        out.add(p, 1)
        out.add(p + 5, length - 5)
        at += 4 + length
    return out.take(), xid, at


def route(bytes block not None, Py_ssize_t at, state):
    cdef uint64_t position = state.position, limit = state.limit, final_lsn = state.final_lsn
    cdef int64_t time = state.time, room = state.room
    cdef dict owned = state.owned
    cdef list log = state.log, pending
    cdef tuple table
    cdef Py_ssize_t length
    cdef Bytes p
    while at < len(block):
        length = frame_at(block, at)
        p = <Bytes>block + at + 4
        if p[0] in b"IUD":
            if length < 5 or not final_lsn:
                raise damaged()
            table = owned.get(read32(p + 1))
            if table is not None and final_lsn >= <uint64_t>table[0]:
                message, pending = p[:length], table[1]
                pending.append(message)
                log.append(message)
        elif p[0] == b"B":
            if length != 21 or final_lsn or not read64(p + 1):
                raise damaged()
            if read64(p + 1) >= limit or not room:
                break
            final_lsn = read64(p + 1)
            room -= 1
            log.append(p[:length])
        elif p[0] == b"C":
            if length != 26 or not final_lsn or read64(p + 2) != final_lsn:
                raise damaged()
            position, time, final_lsn = max(position, read64(p + 10)), <int64_t>read64(p + 18), 0
        else:
            break
        at += 4 + length
    state.position, state.final_lsn, state.time, state.room = position, final_lsn, time, room
    return at


def census(list messages not None):
    cdef Py_ssize_t inserts = 0, updates = 0, deletes = 0
    cdef bytes message
    for message in messages:
        inserts += (<Bytes>message)[0] == b"I"
        updates += (<Bytes>message)[0] == b"U"
        deletes += (<Bytes>message)[0] == b"D"
    return inserts, updates, deletes


@cython.final
cdef class Rows:
    """Finds the values in a row message. Each is given as a pointer to its form, which its length follows."""

    cdef Bytes old[MAX_COLUMNS]
    cdef Bytes last[MAX_COLUMNS]
    cdef int columns[MAX_COLUMNS]
    cdef int width, count
    cdef bint has_both, toasted

    def __init__(self, int width, columns):
        if not 0 <= width <= MAX_COLUMNS or len(columns) > MAX_COLUMNS or not all([0 <= n < width for n in columns]):
            raise damaged()
        self.width, self.count = width, len(columns)
        for n, column in enumerate(columns):
            self.columns[n] = column

    cdef Bytes row(self, Bytes p, Bytes end, Bytes* values) noexcept:
        """Returns the end of the row whose tag is at p, or NULL if it is damaged."""
        cdef int n
        if end - p < 3 or (p[1] << 8 | p[2]) != self.width:
            return NULL
        p += 3
        self.toasted = False
        for n in range(self.width):
            if p >= end:
                return NULL
            values[n] = p
            if p[0] in b"tb" and end - p >= 5 and <Py_ssize_t>read32(p + 1) <= end - p - 5:
                p += 5 + <Py_ssize_t>read32(p + 1)
            elif p[0] in b"nu":
                self.toasted |= p[0] == b"u"
                p += 1
            else:
                return NULL
        return p

    cdef int read(self, bytes message) except -1:
        """Returns the message's kind."""
        cdef Bytes p = message
        cdef Bytes end = p + len(message)
        cdef unsigned char kind = p[0]
        if len(message) > 5 and kind in b"IUD":
            p += 5
            self.has_both = kind == b"U" and p[0] in b"KO"
            if self.has_both:
                p = self.row(p, end, self.old)
            if p != NULL and p < end and (p[0] in b"KO" if kind == b"D" else p[0] == b"N"):
                if self.row(p, end, self.last) == end:
                    return kind
        raise damaged()

    cdef int add_key(self, Bytes* values, Buffer out) except -1:
        """Returns whether the key is whole."""
        cdef int n
        cdef Bytes p
        for n in range(self.count):
            p = values[self.columns[n]]
            if p[0] in b"nu":
                return False
            out.add(p + 1, 4 + <Py_ssize_t>read32(p + 1))
        return True

    cdef bytes key(self, Bytes* values, Buffer out):
        out.size = 0
        return out.take() if self.add_key(values, out) else None

    cdef bint keeps_key(self) noexcept:
        cdef int n
        if self.has_both:
            for n in range(self.count):
                if not is_same(self.old[self.columns[n]], self.last[self.columns[n]]):
                    return False
        return True


cdef struct Keyed:  # One change, for sorting by key.
    uint64_t head  # The first bytes in which any keys differ. They decide most comparisons.
    Bytes key
    uint32_t length, index
    unsigned char kind, toasted


cdef inline int compare_keys(const Keyed* a, const Keyed* b) noexcept nogil:
    if a.head != b.head:
        return -1 if a.head < b.head else 1
    # Each value follows its length, so no key begins with another.
    return memcmp(a.key, b.key, min(a.length, b.length))


cdef int compare_changes(const void* a, const void* b) noexcept nogil:
    return compare_keys(<Keyed*>a, <Keyed*>b) or (-1 if (<Keyed*>a).index < (<Keyed*>b).index else 1)


cdef void distribute(const Keyed* changes, Keyed* to, Py_ssize_t count, int shift) noexcept nogil:
    """One pass of a radix sort, by a byte of `head`."""
    cdef Py_ssize_t[257] starts
    cdef Py_ssize_t n
    memset(starts, 0, sizeof(starts))
    for n in range(count):
        starts[1 + (changes[n].head >> shift & 255)] += 1
    for n in range(256):
        starts[n + 1] += starts[n]
    for n in range(count):
        to[starts[changes[n].head >> shift & 255]] = changes[n]
        starts[changes[n].head >> shift & 255] += 1


cdef Keyed* sort_by_key(Keyed* changes, Py_ssize_t count, Bytes keys) noexcept nogil:
    """`keys` has the changes' keys, one after another. `changes` has room for twice their number."""
    cdef Py_ssize_t n, at, shift, start = 0, shared = changes[0].length
    cdef Keyed* spare = changes + count
    cdef Bytes key = keys
    cdef uint64_t differing = 0
    cdef bint is_sorted = True
    # Find how many bytes all keys begin with. No key begins with another, so this stays within each.
    for n in range(count):
        changes[n].key = key
        at = 0
        while at < shared and key[at] == keys[at]:
            at += 1
        shared = at
        key += changes[n].length
    for n in range(count):
        changes[n].head = 0
        for at in range(shared, shared + 8):
            changes[n].head = changes[n].head << 8 | (changes[n].key[at] if at < changes[n].length else 0)
        differing |= changes[n].head ^ changes[0].head
        is_sorted = is_sorted and (n == 0 or compare_keys(&changes[n - 1], &changes[n]) <= 0)
    if is_sorted:
        return changes
    for shift in range(0, 64, 8):
        if differing >> shift & 255:
            distribute(changes, spare, count, shift)
            changes, spare = spare, changes
    # Changes with the same head may still differ further on.
    for n in range(1, count + 1):
        if n == count or changes[n].head != changes[start].head:
            if n - start > 1:
                qsort(changes + start, n - start, sizeof(Keyed), compare_changes)
            start = n
    return changes


def fold(list messages not None, int width, key):
    """Sorts the changes, where the Python one has dictionaries. That needs no object for each key."""
    cdef Rows reader = Rows(width, key)
    cdef Buffer keys = Buffer(), sorting = Buffer()
    cdef Py_ssize_t n, before, inserted_at = 0, count = len(messages)
    cdef list deleted = [], updated = [], fleeting = [], inserted = [None] * count
    cdef bint toasted = False, foldable = True
    cdef bytes message
    # These are the current key's entries in deleted, updated, inserted and fleeting.
    cdef bytes delete = None, update = None, insert = None, fled = None
    keys.reserve(1)
    sorting.reserve(2 * count * sizeof(Keyed))
    cdef Keyed* changes = <Keyed*>sorting.data
    for n in range(count):
        changes[n].kind = reader.read(messages[n])
        before = keys.size
        foldable = foldable and reader.add_key(reader.last, keys) and reader.keeps_key()
        changes[n].length, changes[n].index, changes[n].toasted = keys.size - before, n, reader.toasted
    if not foldable:
        return None
    if count:
        changes = sort_by_key(changes, count, keys.data)
    for n in range(count):
        message = messages[changes[n].index]
        if changes[n].kind == b"I":
            if insert is not None or update is not None:
                return None
            insert, inserted_at = message, changes[n].index
        elif insert is None and (delete is not None or fled is not None):
            return None
        elif changes[n].kind == b"U":
            if changes[n].toasted:
                toasted = True
                if insert is not None or update is not None:
                    message = rows.overlay(insert or update, message, width)
            if insert is not None:
                insert = message
            else:
                update = message
        elif insert is None:
            update, delete = None, message
        else:
            insert = None
            if delete is None:
                fled = message
        if n + 1 == count or compare_keys(&changes[n], &changes[n + 1]):  # This was the key's last change.
            if delete is not None:
                deleted.append(delete)
            if update is not None:
                updated.append(update)
            if fled is not None:
                fleeting.append(fled)
            if insert is not None:
                inserted[inserted_at] = insert
            delete = update = insert = fled = None
    return rows.Net(deleted, updated, [message for message in inserted if message is not None], fleeting, toasted)


def around_moves(list messages not None, int width, key):
    cdef Rows reader = Rows(width, key)
    cdef Buffer scratch = Buffer()
    cdef set moved = set()
    cdef list keys = [], staying = [], moving = []
    cdef bytes message, found, old
    for message in messages:
        reader.read(message)
        found = reader.key(reader.last, scratch)
        if reader.has_both and (old := reader.key(reader.old, scratch)) != found:
            moved.add(old)
            moved.add(found)
            found = found if old is not None else None
        keys.append(found)
    moved.discard(None)
    for message, found in zip(messages, keys):
        (moving if found in moved else staying).append(message)
    return staying, moving


cdef inline object value_at(Bytes p):
    return None if p[0] == b"n" else UNCHANGED if p[0] == b"u" else p[5:5 + <Py_ssize_t>read32(p + 1)]


cdef inline bint is_same(Bytes a, Bytes b) noexcept:
    if a[0] in b"nu" or b[0] in b"nu":
        return a[0] == b[0]
    return read32(a + 1) == read32(b + 1) and memcmp(a + 5, b + 5, read32(a + 1)) == 0


def changes(list log not None, dict layouts not None):
    cdef Rows reader = Rows(0, ())
    cdef Buffer signature = Buffer()
    cdef Bytes new[MAX_COLUMNS]
    cdef Bytes* old
    cdef list found = [], row
    cdef bytes message
    cdef tuple layout
    cdef Py_ssize_t index
    cdef int n, width
    cdef unsigned char flags
    for index in range(len(log)):
        message = log[index]
        if message[:1] == b"B":
            continue
        layout = layouts.get(read32(<Bytes>message + 1) if len(message) >= 5 else int.from_bytes(message[1:5]))
        if layout is None:
            continue
        reader.width = width = layout[0]
        if not 0 <= width <= MAX_COLUMNS:
            raise damaged()
        reader.read(message)
        old = &reader.old[0] if reader.has_both else &reader.last[0]
        row = [None] * (2 * width)
        for n in range(width):
            new[n] = old[n] if reader.last[n][0] == b"u" and old[n][0] != b"n" else reader.last[n]
            row[n] = value_at(old[n])
            row[width + n] = row[n] if new[n] == old[n] else value_at(new[n])
        signature.add(<Bytes>message, 5)
        for n in layout[1]:
            if not 0 <= n < width:
                raise damaged()
            flags = (old[n][0] == b"n") + 2 * (not is_same(old[n], new[n]))
            signature.add(&flags, 1)
        for n in range(width):
            flags = (reader.last[n][0] == b"u") + 2 * (old[n][0] == b"u") + 4 * (new[n][0] == b"u")
            if flags:
                signature.add32(n << 3 | flags)
        found.append((index, signature.take(), tuple(row)))
    return found


cdef inline int add_field(Buffer out, Bytes p) except -1:
    if p[0] == b"u":
        raise damaged()
    return out.add32(0xFFFFFFFFU) if p[0] == b"n" else out.add(p + 1, 4 + <Py_ssize_t>read32(p + 1))


cdef int add_escaped(Buffer out, Bytes p) except -1:
    cdef Py_ssize_t length
    cdef unsigned char c
    cdef unsigned char* to
    if p[0] == b"u":
        raise damaged()
    if p[0] == b"n":
        return out.add(b"\\N", 2)
    length = read32(p + 1)
    out.reserve(2 * length + 1)
    to = out.data + out.size
    for c in p[5:5 + length]:
        if c in b"\\\t\n\r":
            to[0] = b"\\"
            to += 1
            c = c"t" if c == b"\t" else c"n" if c == b"\n" else c"r" if c == b"\r" else c
        to[0] = c
        to += 1
    out.size = to - out.data
    return 0


def copy_data(list messages not None, int width, columns, bint binary):
    cdef Rows reader = Rows(width, columns)
    cdef Buffer out = Buffer()
    cdef bytes message, count = len(columns).to_bytes(2, "big")
    cdef int n
    for message in messages:
        reader.read(message)
        if binary:
            out.add(<Bytes>count, 2)
            for n in range(reader.count):
                add_field(out, reader.last[reader.columns[n]])
        else:
            for n in range(reader.count):
                if n:
                    out.add(b"\t", 1)
                add_escaped(out, reader.last[reader.columns[n]])
            out.add(b"\n", 1)
    return out.take()


def arrays(list messages not None, int width, columns, element_types):
    cdef Rows reader = Rows(width, columns)
    cdef list outs = []
    cdef Buffer out
    cdef bytes message, header
    cdef int n
    for n in range(reader.count):
        out, header = Buffer(), struct.pack("!iiIii", 1, 0, element_types[n], len(messages), 1)
        out.add(<Bytes>header, len(header))
        outs.append(out)
    for message in messages:
        reader.read(message)
        for n in range(reader.count):
            add_field(<Buffer>outs[n], reader.last[reader.columns[n]])
    return [out.take() for out in outs]
