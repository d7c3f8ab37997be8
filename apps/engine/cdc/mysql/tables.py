"""Turns what the log says about any table into changed keys of those that a step follows."""

import zlib
from collections.abc import Iterable, Mapping
from functools import cached_property

from apps.engine.cdc.changed_keys import ChangedKeys
from apps.engine.cdc.mysql.cascades import Cascades
from apps.engine.cdc.mysql.catalog import VERSIONED, Definition
from apps.engine.cdc.mysql.keys import Decoder, choose_decoder
from apps.engine.cdc.mysql.position import Place
from apps.engine.cdc.mysql.rows import CHANGES, Change, Image, RowFormat, read_table_name
from apps.engine.cdc.mysql.server import Server
from apps.engine.cdc.mysql.statements import Name
from apps.engine.connectors.tables import TableName

UNREADABLE = (ValueError, LookupError, TypeError, zlib.error)
MOST_MAPS = 2000


def is_named(server: Server, table: TableName, names: Iterable[Name]) -> bool:
    """Return whether a table, by its folded name, is among those of a statement."""
    return any(
        server.fold(schema) == table.schema and server.fold(name) in ("", table.name)
        for schema, name in names
    )


class MappedTable:
    """A table as one table map describes it."""

    def __init__(self, name: TableName, table_map: bytes) -> None:
        self.name, self.table_map = name, table_map
        self.key_format: tuple[RowFormat, list[Decoder]] | None = None
        self.reference_format: RowFormat | None = None


class Tables:
    """Each `note` method takes an event's place, and sets `is_touched` if a followed table has changed."""

    def __init__(
        self,
        server: Server,
        definitions: Mapping[TableName, Definition],
        starts: Mapping[TableName, Place],
        changes: ChangedKeys,
    ) -> None:
        self.server, self.changes, self.is_touched = server, changes, False
        self.followed = {
            server.fold_table(one.schema, one.name): (one, start) for one, start in starts.items()
        }
        self.definitions = {name: definitions[name] for name in self.followed if name in definitions}
        self._known: dict[bytes, MappedTable] = {}
        self._mapped: dict[bytes, MappedTable] = {}
        self._children: dict[tuple[TableName, bool, frozenset[str]], set[TableName]] = {}

    @cached_property
    def cascades(self) -> Cascades:
        return Cascades(self.server, self.definitions)

    def note_map(self, body: bytes) -> None:
        # The first bytes are a number that the following row events refer to.
        if not (table := self._known.get(body[8:])):
            if len(self._known) >= MOST_MAPS:
                self._known.clear()
            name = self.server.fold_table(*read_table_name(body)[:2])
            table = self._known[body[8:]] = MappedTable(name, body)
        self._mapped[body[:6]] = table

    def end_transaction(self) -> None:
        self._mapped.clear()
        self.is_touched = False

    def note_rows(self, kind: int, body: bytes, place: Place) -> None:
        if not (table := self._mapped.get(body[:6])):
            self.note_unknown("the binary log has rows of a table that it does not name", place)
            return
        if (followed := self.followed.get(table.name)) and place > followed[1]:
            self.is_touched = True
            if followed[0] not in self.changes.reasons:
                self._add_keys(followed[0], table, kind, body)
        if (change := CHANGES[kind]) is Change.INSERT:
            return
        if table.name in self.cascades.keys:
            self._follow_keys(table, change, kind, body, place)
        for hidden in self.cascades.hidden:
            reason = f"a foreign key may have changed it, and the user lacks SELECT on all of {hidden}"
            children = self._find_children(hidden, True, self.cascades.list_referenced(hidden))
            self._compare([hidden, *children], reason, place)

    def note_defined(self, names: list[Name], place: Place) -> None:
        named = [table for table in self.followed if is_named(self.server, table, names)]
        self._compare(named, "it was altered, emptied or replaced at the source", place)
        for parent in self.cascades.keys:
            if is_named(self.server, parent, names):
                # Its rows may have been deleted under another name, or through a foreign key that has gone.
                reason = f"its foreign keys lead to {parent}, which was altered"
                self._compare(self.cascades.follow_any(parent), reason, place)

    def note_unknown(self, reason: str, place: Place) -> None:
        self._compare(self.followed, reason, place)

    def _compare(self, names: Iterable[TableName], reason: str, place: Place) -> None:
        for name in names:
            if (followed := self.followed.get(name)) and place > followed[1]:
                self.is_touched = True
                self.changes.add_all(followed[0], reason)

    def _add_keys(self, name: TableName, table: MappedTable, kind: int, body: bytes) -> None:
        try:
            if not (table.key_format or self._learn_key(table)):
                self.changes.add_all(name, "it has changed, and has no primary key that the log can give")
                return
            assert table.key_format
            row_format, decoders = table.key_format
            images = row_format.read(kind, body)
            if CHANGES[kind] is Change.UPDATE:
                images = _list_updated_keys(images)
            keys = [tuple(map(_decode, decoders, image)) for image in images]
        except UNREADABLE:
            self.changes.add_all(name, "the binary log has a key that Towpath cannot read for certain")
        else:
            self.changes.add(name, keys)

    def _learn_key(self, table: MappedTable) -> bool:
        if not (key := self.definitions[table.name].key):
            return False
        row_format = RowFormat(table.table_map, [column.place for column in key])
        chosen = [found for column in key if (found := choose_decoder(column.native_type, column.charset))]
        if row_format.types != [kind for kind, _ in chosen]:
            raise ValueError
        table.key_format = row_format, [decoder for _, decoder in chosen]
        return True

    def _follow_keys(self, table: MappedTable, change: Change, kind: int, body: bytes, place: Place) -> None:
        definition = self.cascades.definitions.get(table.name)
        updated = self.cascades.list_referenced(table.name) if change is Change.UPDATE else set()
        # A versioned table logs a deletion as an update.
        is_plain = definition and definition.sort != VERSIONED
        if updated and definition and is_plain:
            updated = _find_updated(table, definition, sorted(updated), kind, body)
        if children := self._find_children(table.name, change is Change.DELETE or not is_plain, updated):
            self._compare(children, f"a foreign key may have passed on a change to {table.name}", place)

    def _find_children(self, parent: TableName, deletes: bool, updated: set[str]) -> set[TableName]:
        which = (parent, deletes, frozenset(updated))
        if which not in self._children:
            self._children[which] = self.cascades.follow(parent, deletes=deletes, updated=updated)
        return self._children[which]


def _decode(decoder: Decoder, raw: object) -> str:
    if not isinstance(raw, bytes):
        raise TypeError
    return decoder(raw)


def _list_updated_keys(images: list[Image]) -> list[Image]:
    """Return each row's old key, and its new one if that differs. A minimal image has only what was set."""
    keys = images[::2]
    for before, after in zip(images[::2], images[1::2], strict=True):
        if after != before:
            keys.append([old if new is ... else new for old, new in zip(before, after, strict=True)])
    return keys


def _find_updated(
    table: MappedTable, definition: Definition, names: list[str], kind: int, body: bytes
) -> set[str]:
    """Return those of some columns whose values an update may have changed."""
    try:
        columns = [definition.columns[name] for name in names]
        table.reference_format = table.reference_format or RowFormat(
            table.table_map, [one.place for one in columns]
        )
        images = table.reference_format.read(kind, body)
    except UNREADABLE:
        return set(names)
    return {
        name
        for before, after in zip(images[::2], images[1::2], strict=True)
        for name, column, old, new in zip(names, columns, before, after, strict=True)
        if (column.expression if new is ... else new != old)
    }
