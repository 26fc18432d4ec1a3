from towerfeed_protos.v1 import pipeline_pb2 as _pipeline_pb2
from towerfeed_protos.v1 import rows_pb2 as _rows_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class DescribeRequest(_message.Message):
    __slots__ = ("protocol_version",)
    PROTOCOL_VERSION_FIELD_NUMBER: _ClassVar[int]
    protocol_version: int
    def __init__(self, protocol_version: _Optional[int] = ...) -> None: ...

class Description(_message.Message):
    __slots__ = ("protocol_version", "rejoin_timeout_s")
    PROTOCOL_VERSION_FIELD_NUMBER: _ClassVar[int]
    REJOIN_TIMEOUT_S_FIELD_NUMBER: _ClassVar[int]
    protocol_version: int
    rejoin_timeout_s: float
    def __init__(self, protocol_version: _Optional[int] = ..., rejoin_timeout_s: _Optional[float] = ...) -> None: ...

class RankMessage(_message.Message):
    __slots__ = ("join", "progress", "leave", "unreachable", "consumption")
    JOIN_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    LEAVE_FIELD_NUMBER: _ClassVar[int]
    UNREACHABLE_FIELD_NUMBER: _ClassVar[int]
    CONSUMPTION_FIELD_NUMBER: _ClassVar[int]
    join: Join
    progress: Progress
    leave: Leave
    unreachable: int
    consumption: Consumption
    def __init__(self, join: _Optional[_Union[Join, _Mapping]] = ..., progress: _Optional[_Union[Progress, _Mapping]] = ..., leave: _Optional[_Union[Leave, _Mapping]] = ..., unreachable: _Optional[int] = ..., consumption: _Optional[_Union[Consumption, _Mapping]] = ...) -> None: ...

class Consumption(_message.Message):
    __slots__ = ("seconds", "steps", "examples", "bytes", "workers_s", "network_s", "ranks_s", "full_s", "step", "queued_steps", "received")
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    EXAMPLES_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    WORKERS_S_FIELD_NUMBER: _ClassVar[int]
    NETWORK_S_FIELD_NUMBER: _ClassVar[int]
    RANKS_S_FIELD_NUMBER: _ClassVar[int]
    FULL_S_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    QUEUED_STEPS_FIELD_NUMBER: _ClassVar[int]
    RECEIVED_FIELD_NUMBER: _ClassVar[int]
    seconds: float
    steps: int
    examples: int
    bytes: int
    workers_s: float
    network_s: float
    ranks_s: float
    full_s: float
    step: int
    queued_steps: int
    received: int
    def __init__(self, seconds: _Optional[float] = ..., steps: _Optional[int] = ..., examples: _Optional[int] = ..., bytes: _Optional[int] = ..., workers_s: _Optional[float] = ..., network_s: _Optional[float] = ..., ranks_s: _Optional[float] = ..., full_s: _Optional[float] = ..., step: _Optional[int] = ..., queued_steps: _Optional[int] = ..., received: _Optional[int] = ...) -> None: ...

class Join(_message.Message):
    __slots__ = ("protocol_version", "job", "rank", "world_size", "towers", "seed", "epochs", "pipeline", "position", "fingerprint", "join_timeout_s", "seeks", "member", "roster", "chunk_records", "data_rank", "data_size", "allow_changes", "owner", "priority", "environment", "reconnect_s", "cuts_steps")
    PROTOCOL_VERSION_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    WORLD_SIZE_FIELD_NUMBER: _ClassVar[int]
    TOWERS_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    EPOCHS_FIELD_NUMBER: _ClassVar[int]
    PIPELINE_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    JOIN_TIMEOUT_S_FIELD_NUMBER: _ClassVar[int]
    SEEKS_FIELD_NUMBER: _ClassVar[int]
    MEMBER_FIELD_NUMBER: _ClassVar[int]
    ROSTER_FIELD_NUMBER: _ClassVar[int]
    CHUNK_RECORDS_FIELD_NUMBER: _ClassVar[int]
    DATA_RANK_FIELD_NUMBER: _ClassVar[int]
    DATA_SIZE_FIELD_NUMBER: _ClassVar[int]
    ALLOW_CHANGES_FIELD_NUMBER: _ClassVar[int]
    OWNER_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    ENVIRONMENT_FIELD_NUMBER: _ClassVar[int]
    RECONNECT_S_FIELD_NUMBER: _ClassVar[int]
    CUTS_STEPS_FIELD_NUMBER: _ClassVar[int]
    protocol_version: int
    job: str
    rank: int
    world_size: int
    towers: int
    seed: int
    epochs: int
    pipeline: _pipeline_pb2.Pipeline
    position: _pipeline_pb2.Position
    fingerprint: _pipeline_pb2.Fingerprint
    join_timeout_s: float
    seeks: int
    member: int
    roster: Roster
    chunk_records: int
    data_rank: int
    data_size: int
    allow_changes: bool
    owner: Owner
    priority: float
    environment: Environment
    reconnect_s: float
    cuts_steps: bool
    def __init__(self, protocol_version: _Optional[int] = ..., job: _Optional[str] = ..., rank: _Optional[int] = ..., world_size: _Optional[int] = ..., towers: _Optional[int] = ..., seed: _Optional[int] = ..., epochs: _Optional[int] = ..., pipeline: _Optional[_Union[_pipeline_pb2.Pipeline, _Mapping]] = ..., position: _Optional[_Union[_pipeline_pb2.Position, _Mapping]] = ..., fingerprint: _Optional[_Union[_pipeline_pb2.Fingerprint, _Mapping]] = ..., join_timeout_s: _Optional[float] = ..., seeks: _Optional[int] = ..., member: _Optional[int] = ..., roster: _Optional[_Union[Roster, _Mapping]] = ..., chunk_records: _Optional[int] = ..., data_rank: _Optional[int] = ..., data_size: _Optional[int] = ..., allow_changes: bool = ..., owner: _Optional[_Union[Owner, _Mapping]] = ..., priority: _Optional[float] = ..., environment: _Optional[_Union[Environment, _Mapping]] = ..., reconnect_s: _Optional[float] = ..., cuts_steps: bool = ...) -> None: ...

class Owner(_message.Message):
    __slots__ = ("user", "host", "pid")
    USER_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    user: str
    host: str
    pid: int
    def __init__(self, user: _Optional[str] = ..., host: _Optional[str] = ..., pid: _Optional[int] = ...) -> None: ...

class Environment(_message.Message):
    __slots__ = ("variables", "pip", "log_level")
    class VariablesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    VARIABLES_FIELD_NUMBER: _ClassVar[int]
    PIP_FIELD_NUMBER: _ClassVar[int]
    LOG_LEVEL_FIELD_NUMBER: _ClassVar[int]
    variables: _containers.ScalarMap[str, str]
    pip: str
    log_level: int
    def __init__(self, variables: _Optional[_Mapping[str, str]] = ..., pip: _Optional[str] = ..., log_level: _Optional[int] = ...) -> None: ...

class Roster(_message.Message):
    __slots__ = ("attempt", "members")
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    MEMBERS_FIELD_NUMBER: _ClassVar[int]
    attempt: str
    members: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, attempt: _Optional[str] = ..., members: _Optional[_Iterable[int]] = ...) -> None: ...

class Progress(_message.Message):
    __slots__ = ("received", "barriers", "lead", "unhurried")
    RECEIVED_FIELD_NUMBER: _ClassVar[int]
    BARRIERS_FIELD_NUMBER: _ClassVar[int]
    LEAD_FIELD_NUMBER: _ClassVar[int]
    UNHURRIED_FIELD_NUMBER: _ClassVar[int]
    received: int
    barriers: int
    lead: int
    unhurried: bool
    def __init__(self, received: _Optional[int] = ..., barriers: _Optional[int] = ..., lead: _Optional[int] = ..., unhurried: bool = ...) -> None: ...

class Leave(_message.Message):
    __slots__ = ("step", "reason")
    STEP_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    step: int
    reason: str
    def __init__(self, step: _Optional[int] = ..., reason: _Optional[str] = ...) -> None: ...

class RankUpdate(_message.Message):
    __slots__ = ("roster", "plan", "spec", "workers", "manifests", "gone", "moved", "slowest", "warnings", "stops")
    class WorkersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: str
        def __init__(self, key: _Optional[int] = ..., value: _Optional[str] = ...) -> None: ...
    class MovedEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: int
        def __init__(self, key: _Optional[int] = ..., value: _Optional[int] = ...) -> None: ...
    ROSTER_FIELD_NUMBER: _ClassVar[int]
    PLAN_FIELD_NUMBER: _ClassVar[int]
    SPEC_FIELD_NUMBER: _ClassVar[int]
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    MANIFESTS_FIELD_NUMBER: _ClassVar[int]
    GONE_FIELD_NUMBER: _ClassVar[int]
    MOVED_FIELD_NUMBER: _ClassVar[int]
    SLOWEST_FIELD_NUMBER: _ClassVar[int]
    WARNINGS_FIELD_NUMBER: _ClassVar[int]
    STOPS_FIELD_NUMBER: _ClassVar[int]
    roster: Roster
    plan: Plan
    spec: _rows_pb2.ElementSpec
    workers: _containers.ScalarMap[int, str]
    manifests: _containers.RepeatedCompositeFieldContainer[Manifest]
    gone: _containers.RepeatedScalarFieldContainer[int]
    moved: _containers.ScalarMap[int, int]
    slowest: Progress
    warnings: _containers.RepeatedScalarFieldContainer[str]
    stops: _containers.RepeatedCompositeFieldContainer[Stop]
    def __init__(self, roster: _Optional[_Union[Roster, _Mapping]] = ..., plan: _Optional[_Union[Plan, _Mapping]] = ..., spec: _Optional[_Union[_rows_pb2.ElementSpec, _Mapping]] = ..., workers: _Optional[_Mapping[int, str]] = ..., manifests: _Optional[_Iterable[_Union[Manifest, _Mapping]]] = ..., gone: _Optional[_Iterable[int]] = ..., moved: _Optional[_Mapping[int, int]] = ..., slowest: _Optional[_Union[Progress, _Mapping]] = ..., warnings: _Optional[_Iterable[str]] = ..., stops: _Optional[_Iterable[_Union[Stop, _Mapping]]] = ...) -> None: ...

class Plan(_message.Message):
    __slots__ = ("incarnation", "fingerprint", "steps_per_epoch", "examples_per_epoch", "start")
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    STEPS_PER_EPOCH_FIELD_NUMBER: _ClassVar[int]
    EXAMPLES_PER_EPOCH_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    incarnation: int
    fingerprint: _pipeline_pb2.Fingerprint
    steps_per_epoch: int
    examples_per_epoch: int
    start: _pipeline_pb2.Position
    def __init__(self, incarnation: _Optional[int] = ..., fingerprint: _Optional[_Union[_pipeline_pb2.Fingerprint, _Mapping]] = ..., steps_per_epoch: _Optional[int] = ..., examples_per_epoch: _Optional[int] = ..., start: _Optional[_Union[_pipeline_pb2.Position, _Mapping]] = ...) -> None: ...

class Manifest(_message.Message):
    __slots__ = ("epoch", "count", "after", "chunks", "workers", "starts", "counts", "rows", "places", "sizes", "lengths", "whole")
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    AFTER_FIELD_NUMBER: _ClassVar[int]
    CHUNKS_FIELD_NUMBER: _ClassVar[int]
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    STARTS_FIELD_NUMBER: _ClassVar[int]
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    PLACES_FIELD_NUMBER: _ClassVar[int]
    SIZES_FIELD_NUMBER: _ClassVar[int]
    LENGTHS_FIELD_NUMBER: _ClassVar[int]
    WHOLE_FIELD_NUMBER: _ClassVar[int]
    epoch: int
    count: int
    after: _pipeline_pb2.Position
    chunks: _containers.RepeatedScalarFieldContainer[int]
    workers: _containers.RepeatedScalarFieldContainer[int]
    starts: _containers.RepeatedScalarFieldContainer[int]
    counts: _containers.RepeatedScalarFieldContainer[int]
    rows: _containers.RepeatedScalarFieldContainer[int]
    places: _containers.RepeatedScalarFieldContainer[int]
    sizes: _containers.RepeatedScalarFieldContainer[int]
    lengths: _containers.RepeatedScalarFieldContainer[int]
    whole: bool
    def __init__(self, epoch: _Optional[int] = ..., count: _Optional[int] = ..., after: _Optional[_Union[_pipeline_pb2.Position, _Mapping]] = ..., chunks: _Optional[_Iterable[int]] = ..., workers: _Optional[_Iterable[int]] = ..., starts: _Optional[_Iterable[int]] = ..., counts: _Optional[_Iterable[int]] = ..., rows: _Optional[_Iterable[int]] = ..., places: _Optional[_Iterable[int]] = ..., sizes: _Optional[_Iterable[int]] = ..., lengths: _Optional[_Iterable[int]] = ..., whole: bool = ...) -> None: ...

class Stop(_message.Message):
    __slots__ = ("step", "failure")
    STEP_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    step: int
    failure: _pipeline_pb2.Failure
    def __init__(self, step: _Optional[int] = ..., failure: _Optional[_Union[_pipeline_pb2.Failure, _Mapping]] = ...) -> None: ...

class WorkerMessage(_message.Message):
    __slots__ = ("hello", "result", "advancing", "draining", "background_advancing", "crashed", "output", "samples", "process")
    HELLO_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    ADVANCING_FIELD_NUMBER: _ClassVar[int]
    DRAINING_FIELD_NUMBER: _ClassVar[int]
    BACKGROUND_ADVANCING_FIELD_NUMBER: _ClassVar[int]
    CRASHED_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    PROCESS_FIELD_NUMBER: _ClassVar[int]
    hello: Hello
    result: TaskResult
    advancing: bool
    draining: bool
    background_advancing: int
    crashed: str
    output: Output
    samples: Samples
    process: int
    def __init__(self, hello: _Optional[_Union[Hello, _Mapping]] = ..., result: _Optional[_Union[TaskResult, _Mapping]] = ..., advancing: bool = ..., draining: bool = ..., background_advancing: _Optional[int] = ..., crashed: _Optional[str] = ..., output: _Optional[_Union[Output, _Mapping]] = ..., samples: _Optional[_Union[Samples, _Mapping]] = ..., process: _Optional[int] = ...) -> None: ...

class Output(_message.Message):
    __slots__ = ("attempt", "lines")
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    LINES_FIELD_NUMBER: _ClassVar[int]
    attempt: str
    lines: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, attempt: _Optional[str] = ..., lines: _Optional[_Iterable[str]] = ...) -> None: ...

class SampleOrder(_message.Message):
    __slots__ = ("id", "process", "seconds")
    ID_FIELD_NUMBER: _ClassVar[int]
    PROCESS_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    id: int
    process: int
    seconds: float
    def __init__(self, id: _Optional[int] = ..., process: _Optional[int] = ..., seconds: _Optional[float] = ...) -> None: ...

class Samples(_message.Message):
    __slots__ = ("id", "stacks", "error")
    class StacksEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    ID_FIELD_NUMBER: _ClassVar[int]
    STACKS_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    id: int
    stacks: _containers.ScalarMap[str, int]
    error: str
    def __init__(self, id: _Optional[int] = ..., stacks: _Optional[_Mapping[str, int]] = ..., error: _Optional[str] = ...) -> None: ...

class Hello(_message.Message):
    __slots__ = ("protocol_version", "name", "host", "pid", "address", "threads", "cache", "cache_bytes")
    PROTOCOL_VERSION_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    THREADS_FIELD_NUMBER: _ClassVar[int]
    CACHE_FIELD_NUMBER: _ClassVar[int]
    CACHE_BYTES_FIELD_NUMBER: _ClassVar[int]
    protocol_version: int
    name: str
    host: str
    pid: int
    address: str
    threads: int
    cache: str
    cache_bytes: int
    def __init__(self, protocol_version: _Optional[int] = ..., name: _Optional[str] = ..., host: _Optional[str] = ..., pid: _Optional[int] = ..., address: _Optional[str] = ..., threads: _Optional[int] = ..., cache: _Optional[str] = ..., cache_bytes: _Optional[int] = ...) -> None: ...

class WorkerUpdate(_message.Message):
    __slots__ = ("incarnation", "starts", "released", "tasks", "unloaded", "samples")
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    STARTS_FIELD_NUMBER: _ClassVar[int]
    RELEASED_FIELD_NUMBER: _ClassVar[int]
    TASKS_FIELD_NUMBER: _ClassVar[int]
    UNLOADED_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    incarnation: int
    starts: _containers.RepeatedCompositeFieldContainer[ProcessStart]
    released: _containers.RepeatedScalarFieldContainer[int]
    tasks: _containers.RepeatedCompositeFieldContainer[Task]
    unloaded: _containers.RepeatedScalarFieldContainer[int]
    samples: _containers.RepeatedCompositeFieldContainer[SampleOrder]
    def __init__(self, incarnation: _Optional[int] = ..., starts: _Optional[_Iterable[_Union[ProcessStart, _Mapping]]] = ..., released: _Optional[_Iterable[int]] = ..., tasks: _Optional[_Iterable[_Union[Task, _Mapping]]] = ..., unloaded: _Optional[_Iterable[int]] = ..., samples: _Optional[_Iterable[_Union[SampleOrder, _Mapping]]] = ...) -> None: ...

class ProcessStart(_message.Message):
    __slots__ = ("id", "attempt", "environment")
    ID_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    ENVIRONMENT_FIELD_NUMBER: _ClassVar[int]
    id: int
    attempt: str
    environment: Environment
    def __init__(self, id: _Optional[int] = ..., attempt: _Optional[str] = ..., environment: _Optional[_Union[Environment, _Mapping]] = ...) -> None: ...

class Task(_message.Message):
    __slots__ = ("id", "job", "list", "index", "load", "chunk", "hash", "background", "accepts_list")
    ID_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    LIST_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    LOAD_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    HASH_FIELD_NUMBER: _ClassVar[int]
    BACKGROUND_FIELD_NUMBER: _ClassVar[int]
    ACCEPTS_LIST_FIELD_NUMBER: _ClassVar[int]
    id: int
    job: int
    list: _pipeline_pb2.Source
    index: IndexTask
    load: LoadTask
    chunk: ChunkTask
    hash: HashTask
    background: bool
    accepts_list: bool
    def __init__(self, id: _Optional[int] = ..., job: _Optional[int] = ..., list: _Optional[_Union[_pipeline_pb2.Source, _Mapping]] = ..., index: _Optional[_Union[IndexTask, _Mapping]] = ..., load: _Optional[_Union[LoadTask, _Mapping]] = ..., chunk: _Optional[_Union[ChunkTask, _Mapping]] = ..., hash: _Optional[_Union[HashTask, _Mapping]] = ..., background: bool = ..., accepts_list: bool = ...) -> None: ...

class HashTask(_message.Message):
    __slots__ = ("sources", "shards", "in_windows", "widths")
    SOURCES_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    IN_WINDOWS_FIELD_NUMBER: _ClassVar[int]
    WIDTHS_FIELD_NUMBER: _ClassVar[int]
    sources: _containers.RepeatedCompositeFieldContainer[_pipeline_pb2.Source]
    shards: _containers.RepeatedCompositeFieldContainer[ShardList]
    in_windows: _containers.RepeatedScalarFieldContainer[bool]
    widths: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, sources: _Optional[_Iterable[_Union[_pipeline_pb2.Source, _Mapping]]] = ..., shards: _Optional[_Iterable[_Union[ShardList, _Mapping]]] = ..., in_windows: _Optional[_Iterable[bool]] = ..., widths: _Optional[_Iterable[int]] = ...) -> None: ...

class IndexTask(_message.Message):
    __slots__ = ("sources", "shards")
    SOURCES_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    sources: _containers.RepeatedCompositeFieldContainer[_pipeline_pb2.Source]
    shards: _containers.RepeatedCompositeFieldContainer[_pipeline_pb2.Shard]
    def __init__(self, sources: _Optional[_Iterable[_Union[_pipeline_pb2.Source, _Mapping]]] = ..., shards: _Optional[_Iterable[_Union[_pipeline_pb2.Shard, _Mapping]]] = ...) -> None: ...

class LoadTask(_message.Message):
    __slots__ = ("pipeline", "seed", "shards")
    PIPELINE_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    pipeline: _pipeline_pb2.Pipeline
    seed: int
    shards: _containers.RepeatedCompositeFieldContainer[ShardList]
    def __init__(self, pipeline: _Optional[_Union[_pipeline_pb2.Pipeline, _Mapping]] = ..., seed: _Optional[int] = ..., shards: _Optional[_Iterable[_Union[ShardList, _Mapping]]] = ...) -> None: ...

class Span(_message.Message):
    __slots__ = ("track", "turn", "window", "start", "stop", "shards", "indexed", "others", "left", "as_before")
    TRACK_FIELD_NUMBER: _ClassVar[int]
    TURN_FIELD_NUMBER: _ClassVar[int]
    WINDOW_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    INDEXED_FIELD_NUMBER: _ClassVar[int]
    OTHERS_FIELD_NUMBER: _ClassVar[int]
    LEFT_FIELD_NUMBER: _ClassVar[int]
    AS_BEFORE_FIELD_NUMBER: _ClassVar[int]
    track: int
    turn: int
    window: int
    start: int
    stop: int
    shards: _containers.RepeatedScalarFieldContainer[int]
    indexed: _containers.RepeatedCompositeFieldContainer[_pipeline_pb2.Shard]
    others: _containers.RepeatedScalarFieldContainer[int]
    left: bool
    as_before: bool
    def __init__(self, track: _Optional[int] = ..., turn: _Optional[int] = ..., window: _Optional[int] = ..., start: _Optional[int] = ..., stop: _Optional[int] = ..., shards: _Optional[_Iterable[int]] = ..., indexed: _Optional[_Iterable[_Union[_pipeline_pb2.Shard, _Mapping]]] = ..., others: _Optional[_Iterable[int]] = ..., left: bool = ..., as_before: bool = ...) -> None: ...

class ChunkTask(_message.Message):
    __slots__ = ("chunk", "spans", "phase", "blame", "bytes_max", "epoch", "start", "read_records")
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    SPANS_FIELD_NUMBER: _ClassVar[int]
    PHASE_FIELD_NUMBER: _ClassVar[int]
    BLAME_FIELD_NUMBER: _ClassVar[int]
    BYTES_MAX_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    READ_RECORDS_FIELD_NUMBER: _ClassVar[int]
    chunk: int
    spans: _containers.RepeatedCompositeFieldContainer[Span]
    phase: int
    blame: str
    bytes_max: int
    epoch: int
    start: int
    read_records: int
    def __init__(self, chunk: _Optional[int] = ..., spans: _Optional[_Iterable[_Union[Span, _Mapping]]] = ..., phase: _Optional[int] = ..., blame: _Optional[str] = ..., bytes_max: _Optional[int] = ..., epoch: _Optional[int] = ..., start: _Optional[int] = ..., read_records: _Optional[int] = ...) -> None: ...

class TaskResult(_message.Message):
    __slots__ = ("task", "seconds", "failure", "shards", "chunk", "warnings", "address")
    TASK_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    WARNINGS_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    task: int
    seconds: float
    failure: _pipeline_pb2.Failure
    shards: ShardList
    chunk: ChunkResult
    warnings: _containers.RepeatedScalarFieldContainer[str]
    address: str
    def __init__(self, task: _Optional[int] = ..., seconds: _Optional[float] = ..., failure: _Optional[_Union[_pipeline_pb2.Failure, _Mapping]] = ..., shards: _Optional[_Union[ShardList, _Mapping]] = ..., chunk: _Optional[_Union[ChunkResult, _Mapping]] = ..., warnings: _Optional[_Iterable[str]] = ..., address: _Optional[str] = ...) -> None: ...

class ShardList(_message.Message):
    __slots__ = ("shards",)
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    shards: _containers.RepeatedCompositeFieldContainer[_pipeline_pb2.Shard]
    def __init__(self, shards: _Optional[_Iterable[_Union[_pipeline_pb2.Shard, _Mapping]]] = ...) -> None: ...

class ChunkResult(_message.Message):
    __slots__ = ("counts", "faults", "spec", "first_row", "size_bytes", "read_bytes", "oversized", "read_s", "stage_s", "partial", "offsets", "sizes")
    class StageSEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    FAULTS_FIELD_NUMBER: _ClassVar[int]
    SPEC_FIELD_NUMBER: _ClassVar[int]
    FIRST_ROW_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    READ_BYTES_FIELD_NUMBER: _ClassVar[int]
    OVERSIZED_FIELD_NUMBER: _ClassVar[int]
    READ_S_FIELD_NUMBER: _ClassVar[int]
    STAGE_S_FIELD_NUMBER: _ClassVar[int]
    PARTIAL_FIELD_NUMBER: _ClassVar[int]
    OFFSETS_FIELD_NUMBER: _ClassVar[int]
    SIZES_FIELD_NUMBER: _ClassVar[int]
    counts: _containers.RepeatedScalarFieldContainer[int]
    faults: _containers.RepeatedCompositeFieldContainer[Fault]
    spec: _rows_pb2.ElementSpec
    first_row: str
    size_bytes: int
    read_bytes: int
    oversized: bool
    read_s: float
    stage_s: _containers.ScalarMap[str, float]
    partial: bool
    offsets: _containers.RepeatedScalarFieldContainer[int]
    sizes: bytes
    def __init__(self, counts: _Optional[_Iterable[int]] = ..., faults: _Optional[_Iterable[_Union[Fault, _Mapping]]] = ..., spec: _Optional[_Union[_rows_pb2.ElementSpec, _Mapping]] = ..., first_row: _Optional[str] = ..., size_bytes: _Optional[int] = ..., read_bytes: _Optional[int] = ..., oversized: bool = ..., read_s: _Optional[float] = ..., stage_s: _Optional[_Mapping[str, float]] = ..., partial: bool = ..., offsets: _Optional[_Iterable[int]] = ..., sizes: _Optional[bytes] = ...) -> None: ...

class Fault(_message.Message):
    __slots__ = ("offset", "shard", "record", "failure", "skippable")
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    SHARD_FIELD_NUMBER: _ClassVar[int]
    RECORD_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    SKIPPABLE_FIELD_NUMBER: _ClassVar[int]
    offset: int
    shard: bytes
    record: int
    failure: _pipeline_pb2.Failure
    skippable: bool
    def __init__(self, offset: _Optional[int] = ..., shard: _Optional[bytes] = ..., record: _Optional[int] = ..., failure: _Optional[_Union[_pipeline_pb2.Failure, _Mapping]] = ..., skippable: bool = ...) -> None: ...

class StatusRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Status(_message.Message):
    __slots__ = ("workers", "jobs", "ended", "workers_wanted")
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    JOBS_FIELD_NUMBER: _ClassVar[int]
    ENDED_FIELD_NUMBER: _ClassVar[int]
    WORKERS_WANTED_FIELD_NUMBER: _ClassVar[int]
    workers: _containers.RepeatedCompositeFieldContainer[WorkerStatus]
    jobs: _containers.RepeatedCompositeFieldContainer[JobStatus]
    ended: _containers.RepeatedCompositeFieldContainer[JobStatus]
    workers_wanted: int
    def __init__(self, workers: _Optional[_Iterable[_Union[WorkerStatus, _Mapping]]] = ..., jobs: _Optional[_Iterable[_Union[JobStatus, _Mapping]]] = ..., ended: _Optional[_Iterable[_Union[JobStatus, _Mapping]]] = ..., workers_wanted: _Optional[int] = ...) -> None: ...

class WorkerStatus(_message.Message):
    __slots__ = ("hello", "queued_bytes", "queued_chunks", "chunks_done", "draining", "queue_bytes_max", "idle_s", "awaited_s")
    HELLO_FIELD_NUMBER: _ClassVar[int]
    QUEUED_BYTES_FIELD_NUMBER: _ClassVar[int]
    QUEUED_CHUNKS_FIELD_NUMBER: _ClassVar[int]
    CHUNKS_DONE_FIELD_NUMBER: _ClassVar[int]
    DRAINING_FIELD_NUMBER: _ClassVar[int]
    QUEUE_BYTES_MAX_FIELD_NUMBER: _ClassVar[int]
    IDLE_S_FIELD_NUMBER: _ClassVar[int]
    AWAITED_S_FIELD_NUMBER: _ClassVar[int]
    hello: Hello
    queued_bytes: int
    queued_chunks: int
    chunks_done: int
    draining: bool
    queue_bytes_max: int
    idle_s: float
    awaited_s: float
    def __init__(self, hello: _Optional[_Union[Hello, _Mapping]] = ..., queued_bytes: _Optional[int] = ..., queued_chunks: _Optional[int] = ..., chunks_done: _Optional[int] = ..., draining: bool = ..., queue_bytes_max: _Optional[int] = ..., idle_s: _Optional[float] = ..., awaited_s: _Optional[float] = ...) -> None: ...

class JobStatus(_message.Message):
    __slots__ = ("name", "attempt", "phase", "world_size", "received", "enqueue_epoch", "dequeue_epoch", "leases_lost", "skipped_count", "skipped", "error", "bottleneck", "verdict", "ranks", "examples_per_s", "bytes_per_s", "read_s", "stage_s", "owner", "priority", "share")
    class ReceivedEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: int
        def __init__(self, key: _Optional[int] = ..., value: _Optional[int] = ...) -> None: ...
    class StageSEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    PHASE_FIELD_NUMBER: _ClassVar[int]
    WORLD_SIZE_FIELD_NUMBER: _ClassVar[int]
    RECEIVED_FIELD_NUMBER: _ClassVar[int]
    ENQUEUE_EPOCH_FIELD_NUMBER: _ClassVar[int]
    DEQUEUE_EPOCH_FIELD_NUMBER: _ClassVar[int]
    LEASES_LOST_FIELD_NUMBER: _ClassVar[int]
    SKIPPED_COUNT_FIELD_NUMBER: _ClassVar[int]
    SKIPPED_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    BOTTLENECK_FIELD_NUMBER: _ClassVar[int]
    VERDICT_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    EXAMPLES_PER_S_FIELD_NUMBER: _ClassVar[int]
    BYTES_PER_S_FIELD_NUMBER: _ClassVar[int]
    READ_S_FIELD_NUMBER: _ClassVar[int]
    STAGE_S_FIELD_NUMBER: _ClassVar[int]
    OWNER_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    SHARE_FIELD_NUMBER: _ClassVar[int]
    name: str
    attempt: str
    phase: str
    world_size: int
    received: _containers.ScalarMap[int, int]
    enqueue_epoch: int
    dequeue_epoch: int
    leases_lost: int
    skipped_count: int
    skipped: _containers.RepeatedCompositeFieldContainer[SkippedRecord]
    error: str
    bottleneck: str
    verdict: str
    ranks: _containers.RepeatedCompositeFieldContainer[RankStatus]
    examples_per_s: float
    bytes_per_s: float
    read_s: float
    stage_s: _containers.ScalarMap[str, float]
    owner: Owner
    priority: float
    share: float
    def __init__(self, name: _Optional[str] = ..., attempt: _Optional[str] = ..., phase: _Optional[str] = ..., world_size: _Optional[int] = ..., received: _Optional[_Mapping[int, int]] = ..., enqueue_epoch: _Optional[int] = ..., dequeue_epoch: _Optional[int] = ..., leases_lost: _Optional[int] = ..., skipped_count: _Optional[int] = ..., skipped: _Optional[_Iterable[_Union[SkippedRecord, _Mapping]]] = ..., error: _Optional[str] = ..., bottleneck: _Optional[str] = ..., verdict: _Optional[str] = ..., ranks: _Optional[_Iterable[_Union[RankStatus, _Mapping]]] = ..., examples_per_s: _Optional[float] = ..., bytes_per_s: _Optional[float] = ..., read_s: _Optional[float] = ..., stage_s: _Optional[_Mapping[str, float]] = ..., owner: _Optional[_Union[Owner, _Mapping]] = ..., priority: _Optional[float] = ..., share: _Optional[float] = ...) -> None: ...

class RankStatus(_message.Message):
    __slots__ = ("rank", "total", "recent")
    RANK_FIELD_NUMBER: _ClassVar[int]
    TOTAL_FIELD_NUMBER: _ClassVar[int]
    RECENT_FIELD_NUMBER: _ClassVar[int]
    rank: int
    total: Consumption
    recent: Consumption
    def __init__(self, rank: _Optional[int] = ..., total: _Optional[_Union[Consumption, _Mapping]] = ..., recent: _Optional[_Union[Consumption, _Mapping]] = ...) -> None: ...

class SkippedRecord(_message.Message):
    __slots__ = ("epoch", "shard", "record", "reason")
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    SHARD_FIELD_NUMBER: _ClassVar[int]
    RECORD_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    epoch: int
    shard: bytes
    record: int
    reason: str
    def __init__(self, epoch: _Optional[int] = ..., shard: _Optional[bytes] = ..., record: _Optional[int] = ..., reason: _Optional[str] = ...) -> None: ...

class CancelRequest(_message.Message):
    __slots__ = ("job", "by")
    JOB_FIELD_NUMBER: _ClassVar[int]
    BY_FIELD_NUMBER: _ClassVar[int]
    job: str
    by: str
    def __init__(self, job: _Optional[str] = ..., by: _Optional[str] = ...) -> None: ...

class CancelReply(_message.Message):
    __slots__ = ("job",)
    JOB_FIELD_NUMBER: _ClassVar[int]
    job: JobStatus
    def __init__(self, job: _Optional[_Union[JobStatus, _Mapping]] = ...) -> None: ...

class LogsRequest(_message.Message):
    __slots__ = ("job", "start")
    JOB_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    job: str
    start: int
    def __init__(self, job: _Optional[str] = ..., start: _Optional[int] = ...) -> None: ...

class Logs(_message.Message):
    __slots__ = ("attempt", "start", "lines", "ended")
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    LINES_FIELD_NUMBER: _ClassVar[int]
    ENDED_FIELD_NUMBER: _ClassVar[int]
    attempt: str
    start: int
    lines: _containers.RepeatedScalarFieldContainer[str]
    ended: bool
    def __init__(self, attempt: _Optional[str] = ..., start: _Optional[int] = ..., lines: _Optional[_Iterable[str]] = ..., ended: bool = ...) -> None: ...

class ProfileRequest(_message.Message):
    __slots__ = ("job", "seconds")
    JOB_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    job: str
    seconds: float
    def __init__(self, job: _Optional[str] = ..., seconds: _Optional[float] = ...) -> None: ...

class Profile(_message.Message):
    __slots__ = ("stacks", "processes", "errors")
    class StacksEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    STACKS_FIELD_NUMBER: _ClassVar[int]
    PROCESSES_FIELD_NUMBER: _ClassVar[int]
    ERRORS_FIELD_NUMBER: _ClassVar[int]
    stacks: _containers.ScalarMap[str, int]
    processes: int
    errors: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, stacks: _Optional[_Mapping[str, int]] = ..., processes: _Optional[int] = ..., errors: _Optional[_Iterable[str]] = ...) -> None: ...
