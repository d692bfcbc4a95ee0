"""Reads the database export: ascend_pytorch_profiler*.db, or msprof_*.db, which lacks torch's tables."""

import sqlite3
from contextlib import closing
from itertools import chain
from pathlib import Path

import numpy as np

from npu_tts.errors import InputError
from npu_tts.profiler.capture import KERNEL, NO_GRAPH, NONE, SPAN, Names, blank, columns
from npu_tts.profiler.intervals import lookup, take
from npu_tts.profiler.readers.timeline import POINT, Call, Timeline, call_of, is_operator

_API = columns("start", "end", "name", "thread", "connection", "kind")
_THREAD = "globalTid & 4294967295"  # the pid is in the upper half
_OPERATOR, _QUEUE = 50001, 50002  # ENUM_API_TYPE


class _Database:
    def __init__(self, connection: sqlite3.Connection, names: Names) -> None:
        self._connection, self.names = connection, names
        tables = [name for (name,) in connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'")]
        self._columns = {
            table: {name for (name,) in connection.execute("SELECT name FROM pragma_table_info(?)", (table,))}
            for table in tables
        }
        if "STRING_IDS" not in self._columns:
            raise sqlite3.DatabaseError("it has no table STRING_IDS")
        strings = connection.execute("SELECT id, value FROM STRING_IDS")
        self._strings = np.fromiter(((key, names[str(text)]) for key, text in strings), columns("id", "name"))

    def has(self, table: str) -> bool:
        return table in self._columns

    def rows(self, table: str, **expressions: str) -> np.ndarray:
        """A column or table that this release lacks reads as NONE or as empty. Times may be stored as text."""
        dtype = columns(*expressions)
        if not self.has(table):
            return blank(0, dtype)
        wanted = (text if text.split()[0] in self._columns[table] else "NULL" for text in expressions.values())
        cells = ", ".join(f"coalesce(CAST({text} AS INTEGER), {NONE})" for text in wanted)
        values = chain.from_iterable(self._connection.execute(f"SELECT {cells} FROM {table}"))
        rows = np.fromiter(values, np.int64).view(dtype)
        for column in expressions.keys() & {"name", "type", "core"}:
            rows[column] = take(self._strings["name"], lookup(self._strings["id"], rows[column])).clip(min=0)
        return rows

    def api(self, table: str, name: str = "name") -> np.ndarray:
        texts = "startNs", "endNs", name, _THREAD, "connectionId", "type"
        return self.rows(table, **dict(zip(_API.names or (), texts, strict=True)))


def _as(dtype: np.dtype, rows: np.ndarray, **sources: str) -> np.ndarray:
    """`rows` converted to `dtype`. Each column comes from the column of its name, unless `sources` names another."""
    result = blank(len(rows), dtype)
    for column in dtype.names or ():
        if (source := sources.get(column, column)) in (rows.dtype.names or ()):
            result[column] = rows[source]
    return result


def _tasks(db: _Database) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Every task and collective, whether it is a kernel, and its connection."""
    timed = {"start": "startNs", "end": "endNs", "device": "deviceId", "connection": "connectionId"}
    found = db.rows("TASK", **timed, name="taskType", stream="streamId", graph="modelId", key="globalTaskId")
    compute = db.rows("COMPUTE_TASK_INFO", key="globalTaskId", name="name", type="opType", core="taskType")
    collectives = db.rows("COMMUNICATION_OP", **timed, name="opName", type="opType")
    tasks = np.concatenate([_as(KERNEL, rows) for rows in (found, collectives)])
    own, others = tasks[: len(found)], tasks[len(found) :]

    info = lookup(compute["key"], found["key"])
    own["name"] = np.where(info == NONE, own["name"], take(compute["name"], info))
    own["type"], own["core"] = (take(compute[column], info).clip(min=0) for column in ("type", "core"))
    own["graph"][own["graph"] == NO_GRAPH] = NONE
    others["core"] = db.names["COMMUNICATION"]
    of_their_tasks = take(found["device"], lookup(found["connection"], collectives["connection"]))
    others["device"] = np.where(others["device"] == NONE, of_their_tasks, others["device"])
    tasks["device"] = db.names.of_numbers(tasks["device"])
    is_kernel = np.concatenate([info != NONE, np.ones(len(others), bool)])
    return tasks, is_kernel, np.concatenate([found["connection"], collectives["connection"]])


def _timeline(db: _Database) -> Timeline:
    names = db.names
    tasks, is_kernel, connections = _tasks(db)
    links = db.rows("CONNECTION_IDS", id="id", connection="connectionId")
    torch = db.api("PYTORCH_API")
    queue = torch[torch["kind"] == _QUEUE]
    queue["connection"] = take(links["connection"], lookup(links["id"], queue["connection"]))
    entering = names.where(queue["name"], lambda name: name.startswith("Enqueue"))
    queued = {names.texts[name].partition("@")[2] for name in np.unique(queue["name"])}
    torch = torch[(torch["kind"] == _OPERATOR) | (torch["kind"] == NONE)]
    operator_of_link = lookup(torch["connection"], links["id"])
    known = operator_of_link != NONE
    operator = take(operator_of_link[known], lookup(links["connection"][known], connections))
    operator[is_kernel & (tasks["graph"] != NONE)] = NONE  # that would be the operator that was captured
    tasks["thread"], tasks["launched"] = take(torch["thread"], operator), take(torch["start"], operator)

    calls = db.api("CANN_API")
    kinds = names.map(calls["name"], call_of)
    marks = db.api("MSTX_EVENTS", "message")
    return Timeline(
        tasks,
        is_kernel,
        connections,
        calls=_as(POINT, calls, id="connection", time="start"),
        replay_calls=calls["connection"][kinds == Call.REPLAY],
        ranges=_as(SPAN, torch[~names.where(torch["name"], lambda name: is_operator(name) or name in queued)]),
        syncs=_as(SPAN, calls[kinds == Call.SYNC]) if len(calls) else None,
        marks=_as(SPAN, marks[marks["end"] > marks["start"]]),
        enqueues=_as(POINT, queue[entering], id="connection", time="start"),
        dequeues=_as(SPAN, queue[~entering], name="connection"),
    )


def read_database(path: Path, names: Names) -> Timeline:
    # `immutable` keeps SQLite from making its journal and lock files in the capture's folder, and from reading them.
    for suffix in ("-wal", "-journal"):
        if (log := path.with_name(path.name + suffix)).exists() and log.stat().st_size:
            raise InputError(f"{path} is still open, or its export was interrupted: {log.name} holds unsaved changes.")
    try:
        with closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro&immutable=1", uri=True)) as connection:
            connection.text_factory = lambda text: text.decode(errors="replace")
            return _timeline(_Database(connection, names))
    except sqlite3.DatabaseError as error:
        raise InputError(f"{path} is cut short, or is not a profiler's database: {error}.") from None
