"""SYNTHETIC captures, written from the documented structure. Every time in them is invented.

No capture of ACL graph replay may be redistributed, so this is all that replay attribution is tested on.
"""

import json
import sqlite3
from contextlib import closing

from npu_tts.profiler.capture import Names
from npu_tts.tracing import notes

EPOCH = 1_778_463_157_000_000_123
MAIN, QUEUE, PYTHON, CANN, HARDWARE, OVERLAP = 4001, 4002, 4001, 9001, 9002, 9003
NO_GRAPH = 4294967295
HEADER = (
    "Device_id,Model ID,Task ID,Stream ID,Name,Type,OP State,Accelerator Core,Start Time(us),Duration(us),"
    "Wait Time(us),Block Num,Input Shapes," + ",".join(f"counter_{i}" for i in range(33))
)
SCHEMA = {
    "STRING_IDS": "id, value",
    "TASK": "startNs, endNs, deviceId, connectionId, globalTaskId, taskType, streamId, modelId",
    "COMPUTE_TASK_INFO": "name, globalTaskId, taskType, opType",
    "CANN_API": "startNs, endNs, globalTid, connectionId, name",
    "PYTORCH_API": "startNs TEXT, endNs TEXT, globalTid, connectionId, name, type",
    "CONNECTION_IDS": "id, connectionId",
    "MSTX_EVENTS": "startNs, endNs, eventType, message, globalTid",
}
_COUNTERS = ",".join(["0.123", "86.807", "3636407"] * 11)


def us(ns):
    return f"{(EPOCH + ns) // 1000}.{(EPOCH + ns) % 1000:03}"


class Synthetic:
    """Times are nanoseconds from 0. The text form streams to disk; `database` writes the same events as one."""

    def __init__(self, folder, database=False, torch_flows=True, level0=False):
        self.out = folder / "ASCEND_PROFILER_OUTPUT"
        self.out.mkdir(parents=True)
        self.database, self.torch_flows, self.level0 = database, torch_flows, level0
        self.ids, self.strings, self.tables = 0, Names(), {name: [] for name in SCHEMA}

    def __enter__(self):
        self.trace, self.table = ((self.out / name).open("w") for name in ("trace_view.json", "kernel_details.csv"))
        self.trace.write("[")
        short = "Device_id,Name,Type,Accelerator Core,Start Time(us),Duration(us),Wait Time(us),Block Num"
        self.table.write(f"{short if self.level0 else HEADER}\n")
        return self

    def __exit__(self, *error):
        tracks = {PYTHON: "Python", CANN: "CANN", HARDWARE: "Ascend Hardware", OVERLAP: "Overlap Analysis"}
        last = [{"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}} for pid, name in tracks.items()]
        last.append({"ph": "M", "name": "process_labels", "pid": HARDWARE, "args": {"labels": "NPU 0"}})
        self.trace.write(json.dumps(last)[1:])
        self.trace.close()
        self.table.close()
        if self.database:
            for path in self.out.iterdir():
                path.unlink()
            self.tables["STRING_IDS"] = list(enumerate(self.strings.texts))
            with closing(sqlite3.connect(self.out / "ascend_pytorch_profiler.db")) as db, db:
                for name, rows in self.tables.items():
                    db.execute(f"CREATE TABLE {name} ({SCHEMA[name]})")
                    db.executemany(f"INSERT INTO {name} VALUES (?{', ?' * SCHEMA[name].count(',')})", rows)

    def _id(self):
        self.ids += 1
        return self.ids

    def _row(self, table, *values):
        if self.database:
            self.tables[table].append([self.strings[v] if isinstance(v, str) else v for v in values])

    def _span(self, name, pid, tid, start, length, rest):
        head = f'"ph": "X", "name": {json.dumps(name)}, "pid": {pid}, "tid": {tid}'
        self.trace.write(f'{{{head}, "ts": "{us(start)}", "dur": {length / 1000}, {rest}}}, ')

    def _flow(self, category, name, key, *ends):
        for phase, (pid, tid, time) in zip("sf", ends, strict=True):
            head = f'"ph": "{phase}", "bp": "e", "name": "{name}", "id": {key}, "pid": {pid}, "tid": {tid}'
            self.trace.write(f'{{{head}, "ts": "{us(time)}", "cat": "{category}"}}, ')

    def _host(self, name, start, length, thread, category="cpu_op", connection=None):
        queued, link = category != "cpu_op", connection and self._id()
        args = f'"correlation_id": {connection}' if queued else '"Sequence number": -1, "Fwd thread id": 0'
        self._span(name, PYTHON, thread, start, length, f'"cat": "{category}", "args": {{{args}}}')
        self._row(
            "PYTORCH_API", EPOCH + start, EPOCH + start + length, PYTHON << 32 | thread, link, name, 50001 + queued
        )
        if link:
            self._row("CONNECTION_IDS", link, connection)

    def _call(self, name, start, thread, length=50):
        connection = self._id()
        if not self.level0:
            args = f'"Thread Id": {thread}, "Mode": "ACL_RTS", "level": "acl", "id": "0", "connection_id": {connection}'
            self._span(name, CANN, thread, start, length, f'"args": {{{args}}}')
            self._row(
                "CANN_API",
                EPOCH + start,
                EPOCH + start + length,
                PYTHON << 32 | thread,
                connection,
                name.partition("@")[2],
            )
        return connection

    def _task(self, name, kind, start, length, connection, graph=NO_GRAPH, stream=2):
        key = self._id()
        args = f'"Model Id": {graph}, "Task Type": "{kind}", "Physic Stream Id": {stream}, "Task Id": {key % 65536}'
        args += f', "Batch Id": 0, "Subtask Id": 4294967295, "connection_id": {connection}'
        self._span(name, HARDWARE, stream, start, length, f'"args": {{{args}}}')
        self._row("TASK", EPOCH + start, EPOCH + start + length, 0, connection, key, kind, stream, graph)
        return key

    def kernel(self, kind, start, length, connection=0, graph=NO_GRAPH, stream=2, core="AI_CORE", table_graph=None):
        name = f"aclnn{kind}_{kind}AiCore_{kind}"
        self._row(
            "COMPUTE_TASK_INFO", name, self._task(name, core, start, length, connection, graph, stream), core, kind
        )
        self._span("Computing", OVERLAP, 2, start, length, '"args": {}')
        self._span("Free", OVERLAP, 3, start + length, 1, '"args": {}')
        quoted = ['"{}"'.format(text.replace('"', '""')) for text in (name, kind)]
        times = f"{us(start)}\t,{length / 1000:.3f},0,8"
        if self.level0:
            self.table.write(f"0,{quoted[0]},N/A,N/A,{times}\n")
        else:
            ids = f"0,{table_graph or graph},1,{stream},{quoted[0]},{quoted[1]}"
            self.table.write(f'{ids},static,{core},{times},"""1,1024;1024""",{_COUNTERS}\n')

    def range(self, name, start, end, thread=MAIN):
        self._host(name, start, end - start, thread)

    def mark(self, name, start, end, thread=MAIN):
        self._span(name, 77, thread, start, end - start, '"args": {"mark_id": 1, "event_type": "start/end"}')
        self._row("MSTX_EVENTS", EPOCH + start, EPOCH + end, 2, name, PYTHON << 32 | thread)

    def note(self, kind, time, **facts):
        self.range(notes.as_name(kind, facts), time, time + 1)

    def sync(self, start, end):
        self._call("AscendCL@aclrtSynchronizeStreamWithTimeout", start, MAIN, end - start)

    def eager(self, kind, launched, start, length, thread=MAIN, dequeued=None, stream=2, core="AI_CORE"):
        """As torch_npu launches: an operator queues the call, and another thread makes it, at `dequeued`."""
        dequeued, correlation = dequeued or launched + 300, self._id()
        connection = self._call("Node@launch", dequeued + 10, QUEUE)
        self._call(f"AscendCL@aclnn{kind}", dequeued + 5, QUEUE)
        self._host(f"aten::{kind}", launched, 200, thread)
        self._host("empty_tensor", launched + 5, 10, thread)
        self._host(f"aclnn{kind}", launched + 20, 100, thread, connection=connection if self.torch_flows else None)
        self._host("Enqueue", launched + 30, 20, thread, "enqueue", correlation)
        self._host(f"Dequeue@aclnn{kind}", dequeued, 100, QUEUE, "dequeue", correlation)
        self._flow(
            "async_task_queue",
            "enqueue_to_dequeue",
            correlation,
            (PYTHON, thread, launched + 30),
            (PYTHON, QUEUE, dequeued),
        )
        self.kernel(kind, start, length, connection, stream=stream, core=core)
        task = HARDWARE, stream, start
        self._flow("HostToDevice", "HostToDevice", f'"{connection}000000000000"', (CANN, QUEUE, dequeued + 10), task)
        if self.torch_flows:
            self._flow("async_npu", "torch_to_npu", EPOCH + start, (PYTHON, thread, launched + 20), task)

    def direct(self, kind, launched, start, length):
        """As plain msprof sees a launch with no task queue. Returns the call's id."""
        self.kernel(kind, start, length, connection := self._call("Node@launch", launched, MAIN))
        return connection

    def replay(self, called, graph, start, kernels, gap=100, stale=1, table_graph=None):
        """`kernels` are pairs of a type and a length. They carry the `stale` id of their capture. Returns the end."""
        connection, time = self._call("AscendCL@aclmdlRIExecuteAsync", called, MAIN), start + 500
        self._task("MODEL_EXECUTE", "MODEL_EXECUTE", start, 6000, connection, graph)
        self._flow(
            "HostToDevice", "HostToDevice", f'"{connection}000000000000"', (CANN, MAIN, called), (HARDWARE, 2, start)
        )
        for kind, length in kernels:
            self.kernel(kind, time, length, stale, graph, 100 + graph, table_graph=table_graph)
            time += length + gap
        self._task("NOTIFY_RECORD", "NOTIFY_RECORD", time, 20, stale, graph, 100 + graph)
        end = max(time, start + 6100) + 100
        self._task("MODEL_WAIT_COMPLETE", "MODEL_WAIT_COMPLETE", start + 6000, end - start - 6000, connection, graph)
        return end


LAYER = [("AddRmsNorm", 2000), ("MatMulV2", 9000), ("FusedInferAttentionScore", 6000), ("SwiGlu", 1500)]
ENGINE = {
    "model": "SYNTHETIC",
    "device": "npu",
    "chip": "Ascend910B3",
    "dtype": "bfloat16",
    "chunk_frames": 8,
    "stage_graphs": True,
    "weight_bytes": {"talker": 10_000_000, "code predictor": 30_000_000},
    "graphs": [{"name": "frame", "graphs": 2}],
    "operators": [{"operator": "swiglu", "form": "npu_swiglu"}, {"operator": "rope", "form": "npu_rotary"}],
}


def speech(capture, frames=8, layers=2, **engine):
    """The host runs ahead: it issues a step's replays at once, then waits. Returns the end."""
    device = host = 0
    capture.note("engine", 0, **ENGINE | engine)
    for frame in range(1, frames + 1):
        for name, graph, depth in (("talker", 0, layers), ("code predictor", 48, 3 * layers)):
            capture.range(f"stage:{name}", host, host + 20_000)
            device = capture.replay(host + 1000, graph, max(device, host + 5000), LAYER * depth)
            host += 20_000
        if frame % 4 == 0:
            capture.range("stage:vocoder", host, host + 20_000)
            device = capture.replay(host + 1000, 7, device, [("Conv2D", 30_000)] * layers)
            capture.range("stage:device wait", host + 20_000, device + 1000)
            capture.sync(host + 20_100, device + 500)
            capture.note("step", device + 1500, frames=4, rows=1, audio_seconds=0.32)
            capture.range("stage:audio writing", device + 2000, host := device + 30_000)
    return host
