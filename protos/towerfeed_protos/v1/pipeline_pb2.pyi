from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Source(_message.Message):
    __slots__ = ("format", "patterns", "directory", "skip_bad_records")
    class Format(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        TFRECORD: _ClassVar[Source.Format]
    TFRECORD: Source.Format
    FORMAT_FIELD_NUMBER: _ClassVar[int]
    PATTERNS_FIELD_NUMBER: _ClassVar[int]
    DIRECTORY_FIELD_NUMBER: _ClassVar[int]
    SKIP_BAD_RECORDS_FIELD_NUMBER: _ClassVar[int]
    format: Source.Format
    patterns: _containers.RepeatedScalarFieldContainer[bytes]
    directory: bytes
    skip_bad_records: int
    def __init__(self, format: _Optional[_Union[Source.Format, str]] = ..., patterns: _Optional[_Iterable[bytes]] = ..., directory: _Optional[bytes] = ..., skip_bad_records: _Optional[int] = ...) -> None: ...

class Shuffle(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Stage(_message.Message):
    __slots__ = ("kind", "name", "numpy")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        MAP: _ClassVar[Stage.Kind]
        RANDOM_MAP: _ClassVar[Stage.Kind]
        FILTER: _ClassVar[Stage.Kind]
        PARSE_EXAMPLE: _ClassVar[Stage.Kind]
        MAP_ROWS: _ClassVar[Stage.Kind]
        UNBATCH: _ClassVar[Stage.Kind]
    MAP: Stage.Kind
    RANDOM_MAP: Stage.Kind
    FILTER: Stage.Kind
    PARSE_EXAMPLE: Stage.Kind
    MAP_ROWS: Stage.Kind
    UNBATCH: Stage.Kind
    KIND_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    NUMPY_FIELD_NUMBER: _ClassVar[int]
    kind: Stage.Kind
    name: str
    numpy: bool
    def __init__(self, kind: _Optional[_Union[Stage.Kind, str]] = ..., name: _Optional[str] = ..., numpy: bool = ...) -> None: ...

class SourceFile(_message.Message):
    __slots__ = ("path", "text", "module", "is_package", "settings")
    class SettingsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: bytes
        def __init__(self, key: _Optional[str] = ..., value: _Optional[bytes] = ...) -> None: ...
    PATH_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    MODULE_FIELD_NUMBER: _ClassVar[int]
    IS_PACKAGE_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    path: bytes
    text: str
    module: str
    is_package: bool
    settings: _containers.ScalarMap[str, bytes]
    def __init__(self, path: _Optional[bytes] = ..., text: _Optional[str] = ..., module: _Optional[str] = ..., is_package: bool = ..., settings: _Optional[_Mapping[str, bytes]] = ...) -> None: ...

class Code(_message.Message):
    __slots__ = ("functions", "files", "python_version")
    FUNCTIONS_FIELD_NUMBER: _ClassVar[int]
    FILES_FIELD_NUMBER: _ClassVar[int]
    PYTHON_VERSION_FIELD_NUMBER: _ClassVar[int]
    functions: bytes
    files: _containers.RepeatedCompositeFieldContainer[SourceFile]
    python_version: str
    def __init__(self, functions: _Optional[bytes] = ..., files: _Optional[_Iterable[_Union[SourceFile, _Mapping]]] = ..., python_version: _Optional[str] = ...) -> None: ...

class Pipeline(_message.Message):
    __slots__ = ("source", "shuffle", "stages", "batch_size", "drop_remainder", "code")
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    SHUFFLE_FIELD_NUMBER: _ClassVar[int]
    STAGES_FIELD_NUMBER: _ClassVar[int]
    BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    DROP_REMAINDER_FIELD_NUMBER: _ClassVar[int]
    CODE_FIELD_NUMBER: _ClassVar[int]
    source: Source
    shuffle: Shuffle
    stages: _containers.RepeatedCompositeFieldContainer[Stage]
    batch_size: int
    drop_remainder: bool
    code: Code
    def __init__(self, source: _Optional[_Union[Source, _Mapping]] = ..., shuffle: _Optional[_Union[Shuffle, _Mapping]] = ..., stages: _Optional[_Iterable[_Union[Stage, _Mapping]]] = ..., batch_size: _Optional[int] = ..., drop_remainder: bool = ..., code: _Optional[_Union[Code, _Mapping]] = ...) -> None: ...

class Shard(_message.Message):
    __slots__ = ("path", "size_bytes", "records", "digest", "indexed_at")
    PATH_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    RECORDS_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    INDEXED_AT_FIELD_NUMBER: _ClassVar[int]
    path: bytes
    size_bytes: int
    records: int
    digest: bytes
    indexed_at: str
    def __init__(self, path: _Optional[bytes] = ..., size_bytes: _Optional[int] = ..., records: _Optional[int] = ..., digest: _Optional[bytes] = ..., indexed_at: _Optional[str] = ...) -> None: ...

class Fingerprint(_message.Message):
    __slots__ = ("seed", "stages", "shards", "records", "names", "sizes", "content")
    SEED_FIELD_NUMBER: _ClassVar[int]
    STAGES_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    RECORDS_FIELD_NUMBER: _ClassVar[int]
    NAMES_FIELD_NUMBER: _ClassVar[int]
    SIZES_FIELD_NUMBER: _ClassVar[int]
    CONTENT_FIELD_NUMBER: _ClassVar[int]
    seed: int
    stages: str
    shards: int
    records: int
    names: str
    sizes: str
    content: str
    def __init__(self, seed: _Optional[int] = ..., stages: _Optional[str] = ..., shards: _Optional[int] = ..., records: _Optional[int] = ..., names: _Optional[str] = ..., sizes: _Optional[str] = ..., content: _Optional[str] = ...) -> None: ...

class Position(_message.Message):
    __slots__ = ("epoch", "step", "record", "example", "skipped")
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    RECORD_FIELD_NUMBER: _ClassVar[int]
    EXAMPLE_FIELD_NUMBER: _ClassVar[int]
    SKIPPED_FIELD_NUMBER: _ClassVar[int]
    epoch: int
    step: int
    record: int
    example: int
    skipped: int
    def __init__(self, epoch: _Optional[int] = ..., step: _Optional[int] = ..., record: _Optional[int] = ..., example: _Optional[int] = ..., skipped: _Optional[int] = ...) -> None: ...

class Failure(_message.Message):
    __slots__ = ("kind", "message")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        SERVICE: _ClassVar[Failure.Kind]
        DATA: _ClassVar[Failure.Kind]
        CORRUPT_RECORD: _ClassVar[Failure.Kind]
        PIPELINE: _ClassVar[Failure.Kind]
        USAGE: _ClassVar[Failure.Kind]
        STATE: _ClassVar[Failure.Kind]
        PEER: _ClassVar[Failure.Kind]
        AUTH: _ClassVar[Failure.Kind]
        LIMIT: _ClassVar[Failure.Kind]
    SERVICE: Failure.Kind
    DATA: Failure.Kind
    CORRUPT_RECORD: Failure.Kind
    PIPELINE: Failure.Kind
    USAGE: Failure.Kind
    STATE: Failure.Kind
    PEER: Failure.Kind
    AUTH: Failure.Kind
    LIMIT: Failure.Kind
    KIND_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    kind: Failure.Kind
    message: str
    def __init__(self, kind: _Optional[_Union[Failure.Kind, str]] = ..., message: _Optional[str] = ...) -> None: ...
