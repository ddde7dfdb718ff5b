"""What makes a value on the target equal to the source's, where the two types differ or may print it differently.

Two values are equal if their types' output functions print the same. Where that would tell 1 from 1.00, each side
brings its own value into a common form that loses nothing. No value is ever read into the other side's type: that
would round it as the target did, and run a domain's checks or a user's cast. All casts here are between built-in types.
"""

from dataclasses import dataclass, replace
from functools import cache

from pgsub.pg.sessions import Session

SOURCE = 0
TARGET = 1

_FLOATS = ("float4", "float8")
_NUMBERS = ("int2", "int4", "int8", "oid", "numeric", "money", *_FLOATS)
_OF_FLOATS = ("point", "lseg", "line", "box", "path", "polygon", "circle")
_DAYS = ("date", "timestamp", "timestamptz")
# Pairs in which the first is cast to the second without loss.
_WIDENINGS = ({"cidr", "inet"}, "inet"), ({"macaddr", "macaddr8"}, "macaddr8")

_TYPE = """
    SELECT CASE WHEN t.typnamespace = 'pg_catalog'::regnamespace THEN typname::text
                ELSE format('%s.%I', t.typnamespace::regnamespace, typname) END AS name,
           typbasetype AS base, typtypmod AS typmod,
           CASE WHEN typoutput = 'array_out'::regproc THEN typelem END AS element, typrelid AS relid,
           (SELECT format('%s.%I', pronamespace::regnamespace, proname)
            FROM pg_proc p JOIN pg_language l ON l.oid = prolang
            WHERE p.oid = typsend AND lanname = 'c' AND proargtypes[0] = t.oid) AS send
    FROM pg_type t WHERE oid = $1"""
_FIELDS = """SELECT quote_ident(attname) AS label, atttypid, atttypmod FROM pg_attribute
             WHERE attrelid = $1 AND attnum > 0 AND NOT attisdropped ORDER BY attnum"""


@dataclass(frozen=True)
class ComparedType:
    """A type, with every domain in it replaced by its base type."""

    name: str  # with its schema, unless it is built in
    typmod: int
    element: "ComparedType | None"
    fields: tuple[tuple[str, "ComparedType"], ...]
    send: str | None  # an extension's function that gives the binary form


class Catalog:
    """One side's types, and the number of decimals that its money has."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self.major = session.major
        self.type = cache(self._read)
        with session.atomic():
            session.run("SET LOCAL lc_monetary TO DEFAULT")
            self.money_digits: int = session.value("SELECT scale(1::money::numeric)")

    def _read(self, oid: int, typmod: int) -> ComparedType:
        (row,) = self._session.rows(_TYPE, oid)
        if row.base:
            return self.type(row.base, max(typmod, row.typmod))
        element = self.type(row.element, typmod) if row.element else None
        attributes = self._session.rows(_FIELDS, row.relid) if row.relid else []
        fields = tuple((label, self.type(type_oid, modifier)) for label, type_oid, modifier in attributes)
        return ComparedType(row.name, typmod, element, fields, row.send)


@dataclass(frozen=True)
class Forms:
    catalogs: tuple[Catalog, Catalog]
    binary: bool = False  # whether an extension's types are compared in their binary form

    @property
    def in_binary(self) -> "Forms":
        return replace(self, binary=True)

    def common(self, value: str, here: ComparedType, there: ComparedType) -> tuple[str, str]:
        """For each side, SQL whose result prints the same as the other's exactly if the values are equal."""
        if here.element and there.element:
            forms = self.common("element", here.element, there.element)
            return _each(forms, value) if forms != ("element", "element") else (value, value)
        if here.fields and len(here.fields) == len(there.fields):
            return self._of_fields(value, here, there)
        if self.binary and here.send and there.send and here.name == there.name:
            # The cast takes a domain off, so that no function of the same name can be a better match.
            return f"{here.send}({value}::{here.name})", f"{there.send}({value}::{there.name})"
        # Before 12 a float is printed with 17 digits, and since then with the fewest that tell it apart.
        other_digits = len({catalog.major < 12 for catalog in self.catalogs}) > 1
        if other_digits and here.name == there.name and here.name in (*_FLOATS, *_OF_FLOATS):
            bits = f"{here.name}{'send' if here.name in _FLOATS else '_send'}({value}::{here.name})"
            return (f"CASE WHEN {value} = 'NaN' THEN 'NaN' ELSE {bits} END" if here.name in _FLOATS else bits,) * 2
        other_currency = self.catalogs[SOURCE].money_digits != self.catalogs[TARGET].money_digits
        if (here.name, here.typmod) == (there.name, there.typmod) and not (here.name == "money" and other_currency):
            return value, value
        return self._of_scalars(value, here.name, there.name)

    def _of_fields(self, value: str, here: ComparedType, there: ComparedType) -> tuple[str, str]:
        """Match the fields by position, as the input function of a composite type does."""
        sides: tuple[list[str], list[str]] = ([], [])
        plain = True
        for twins in zip(here.fields, there.fields, strict=True):
            for side, (label, _) in enumerate(twins):
                field = f"({value}).{label}"
                form = self.common(field, twins[SOURCE][1], twins[TARGET][1])[side]
                sides[side].append(form)
                plain &= form == field
        source, target = (f"CASE WHEN num_nulls({value}) = 0 THEN ROW({', '.join(each)})::text END" for each in sides)
        return (value, value) if plain else (source, target)

    def _of_scalars(self, value: str, here: str, there: str) -> tuple[str, str]:
        if here in _FLOATS and there in _FLOATS:  # a real travels as its shortest text
            return (f"{value}::text::float8",) * 2
        if here in _NUMBERS and there in _NUMBERS:
            return self._number(value, here, SOURCE), self._number(value, there, TARGET)
        if here in _DAYS and there in _DAYS and here != "timestamptz":
            # A value without a zone is written as one in UTC.
            local = f"timezone('UTC', {value})" if there == "timestamptz" else value
            return _day(value), _day(local)
        if (here, there) == ("time", "timetz"):
            return value, f"{value}::time"
        if (here, there) == ("json", "jsonb"):
            # Spacing and the order of keys are no part of the value. A repeated key that jsonb has dropped is.
            as_jsonb = f"{value}::jsonb::text"
            kept = f"{_quotes(f'{value}::text')} = {_quotes(as_jsonb)}"
            return f"CASE WHEN {kept} THEN {as_jsonb} ELSE {value}::text END", value
        if there == "bpchar":  # the cast takes the padding off, so a text's own trailing spaces count as lost
            return (f"{value}::text" if here == "bpchar" else value), f"{value}::text"
        for pair, wider in _WIDENINGS:
            if {here, there} == pair:
                return (f"{value}::{wider}",) * 2
        return value, value

    def _trimmed(self, number: str, side: int) -> str:
        if self.catalogs[side].major >= 13:
            return f"trim_scale({number})::text"
        return f"regexp_replace(({number})::text, '(\\.[0-9]*[1-9])0+$|\\.0+$', '\\1')"

    def _number(self, value: str, name: str, side: int) -> str:
        if name == "money":  # this session takes the stored integer for cents
            return self._trimmed(f"{value}::numeric * 1e{2 - self.catalogs[side].money_digits}", side)
        printed = self._trimmed(f"{value}::text::numeric", side)
        if name not in _FLOATS:
            return printed
        # The shortest text of a large float is not its value: the real 123456792 prints as 123456790.
        whole = f"{value} = trunc({value}) AND {value} >= -(2 ^ 63) AND {value} < 2 ^ 63"
        exact = f"WHEN {whole} THEN {value}::int8::text WHEN {value} = 2 ^ 63 THEN '{2**63}'" if side == TARGET else ""
        return f"CASE WHEN abs({value}) = 'Infinity' THEN {value}::text {exact} ELSE {printed} END"


def _each(forms: tuple[str, str], array: str) -> tuple[str, str]:
    source, target = (
        f"""CASE WHEN num_nulls({array}) = 0 THEN concat(array_dims({array}), ARRAY(
                SELECT ROW({form})::text FROM (SELECT unnest({array})) elements (element))) END"""
        for form in forms
    )
    return source, target


def _day(value: str) -> str:
    """SQL that prints a timestamp at midnight in the same way as a date."""
    return f"regexp_replace({value}::text, ' 00:00:00( BC)?$', '\\1')"


def _quotes(text: str) -> str:
    """SQL for how many quotes begin or end a string in some JSON."""
    return f"""length(regexp_replace({text} COLLATE "C", '\\\\.|[^"\\\\]+', '', 'g'))"""
