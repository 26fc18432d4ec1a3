"""Packs a pipeline's functions with the source of the user's own modules, which workers may not have."""

import __future__

import contextlib
import dis
import functools
import importlib.util
import io
import linecache
import marshal
import os
import pickle
import sys
import types
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import cloudpickle

from towerfeed._shipping import global_objects, tf_objects
from towerfeed._shipping.module_globals import flag_values, settings
from towerfeed_protos.errors import PipelineError
from towerfeed_protos.functions import tokenisers
from towerfeed_protos.functions.origins import OWN_PACKAGES, is_installed
from towerfeed_protos.functions.snapshot import UNTOUCHED, Snapshots
from towerfeed_protos.pipeline.tensorflow_v1 import behaves_as_v1
from towerfeed_protos.v1.pipeline_pb2 import Code, SourceFile

_DEPTH_MAX = 12  # of nested packages, since a symbolic link may lead in a circle
_IMPORT_NAME = dis.opmap["IMPORT_NAME"]

# The text that was first sent for each module, so that an edit in mid-run does not reach the workers. A reload gives
# the module a new spec, and then its file is read again.
_imported: dict[Path, tuple[object, str]] = {}


def pack_code(functions: Sequence[Any]) -> Code:
    """Returns the pickled functions, with the source files, module globals and flags that they need."""
    if int(cloudpickle.__version__.partition(".")[0]) < 3:  # pip only warns if another package's pin forces this
        raise PipelineError(
            f"cloudpickle {cloudpickle.__version__} would send dataclasses to the workers without their fields: "
            'run `pip install "cloudpickle>=3"`.'
        )
    pickled = io.BytesIO()
    pickler = _Pickler(pickled)
    if sys.modules["__main__"].__name__ == "__mp_main__":  # the script, under the name that multiprocessing gives it
        cloudpickle.register_pickle_by_value(sys.modules["__main__"])
    try:
        pickler.dump(list(functions))
    except Exception as error:
        raise PipelineError(
            f"The pipeline's functions cannot be sent to workers: {type(error).__name__}: {str(error).rstrip('.')}. "
            "Create such an object inside the function, or at the top of a module that the function is imported from."
        ) from error
    if summaries := _imported_values(functions):
        pickle.dump(summaries, pickled)  # after the functions' pickle, where an older worker does not look
    flags = dict(_pickled_flags(pickler.roots))
    files = {os.fsencode(path): SourceFile(path=os.fsencode(path), text=text) for path, text in pickler.scripts.items()}
    modules = list(_own_modules(pickler.roots))
    for file in modules:
        files.pop(file.path, None)
    version = f"{sys.version_info.major}.{sys.version_info.minor}"
    return Code(
        functions=pickled.getvalue(),
        files=[*files.values(), *modules],
        python_version=version,
        flags=flags,
        tensorflow_v1=behaves_as_v1(),
    )


def _imported_values(functions: Sequence[Any]) -> dict[str, str]:
    """Sums up what the functions read from modules and classes, for workers to compare with what they import."""
    entries = Snapshots(functions).first.items()
    return {key: entry.summary for key, entry in entries if entry.is_imported and entry.summary != UNTOUCHED}


def _pickled_flags(roots: set[str]) -> Iterator[tuple[str, bytes]]:
    """Yields each absl flag's name and pickled value, and adds the packages that the values need to `roots`."""
    for name, value in flag_values().items():
        pickled = io.BytesIO()
        pickler = _Pickler(pickled)
        with contextlib.suppress(Exception):  # the pipeline does not use most flags, so one that fails is left out
            pickler.dump(value)
            roots |= pickler.roots
            yield name, pickled.getvalue()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A cloudpickle pickler that also notes the top-level modules and the scripts that its pickle will need."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.roots: set[str] = set()
        self.scripts: dict[str, str] = {}  # AutoGraph and tracebacks need the text of functions pickled by value

    def reducer_override(self, value: Any) -> Any:
        for special in (global_objects, tokenisers):
            if (reduced := special.reduce(value)) is not NotImplemented:
                return reduced
        if isinstance(value, types.CodeType):
            return marshal.loads, (marshal.dumps(value),)  # cloudpickle would drop the name of its file
        if isinstance(value, types.ModuleType):
            self.roots.add(value.__name__.partition(".")[0])
        elif callable(value) and isinstance(module := getattr(value, "__module__", None), str):
            self.roots.add(module.partition(".")[0])
        if (reduced := tf_objects.reduce(value)) is not NotImplemented:
            return reduced
        reduced = super().reducer_override(value)
        if isinstance(value, types.FunctionType) and reduced is not NotImplemented:
            self._note_by_value(value, attributes=reduced[2][1])
        return reduced

    def _note_by_value(self, function: types.FunctionType, attributes: dict[str, Any]) -> None:
        """Notes the source and the imports of a function that is pickled by value, and amends its `attributes`."""
        path = function.__code__.co_filename
        if is_installed(path):
            return
        self.roots.update(_imports(function.__code__))
        if path not in self.scripts and (lines := linecache.getlines(path, function.__globals__)):
            self.scripts[path] = "".join(lines)
        # AutoGraph compiles the function again. It needs a module that is loaded, and must not evaluate annotations,
        # whose names do not travel.
        attributes["__module__"] = "__main__"
        attributes["__globals__"].setdefault("annotations", __future__.annotations)


def _own_modules(roots: set[str]) -> Iterator[SourceFile]:
    """Yields the user's files under these top-level names, and under all that those files import in turn."""
    todo, seen = sorted(roots), {*roots, "__main__", "__mp_main__"}
    while todo:
        for file in _files(todo.pop()):
            yield file
            found = _imports_of(file.text) - seen
            todo += sorted(found)
            seen |= found


def _files(root: str) -> Iterator[SourceFile]:
    """Yields the files of one top-level module or package, unless it is installed."""
    if root in sys.stdlib_module_names or root.startswith("__") or root in OWN_PACKAGES:
        return
    try:
        spec = importlib.util.find_spec(root)
    except (ImportError, ValueError):
        return
    if spec is None:
        return
    if spec.submodule_search_locations is None:
        if spec.origin and spec.origin.endswith(".py") and not is_installed(spec.origin):
            yield from _read(Path(spec.origin), root)
        return
    for folder in spec.submodule_search_locations:
        if not is_installed(folder):
            yield from _package(Path(folder), root)


def _package(folder: Path, name: str, depth: int = 0) -> Iterator[SourceFile]:
    if depth > _DEPTH_MAX or (folder / "pyvenv.cfg").exists() or not os.access(folder, os.R_OK | os.X_OK):
        return
    files: list[SourceFile] = []
    for entry in os.scandir(folder):
        stem = entry.name.removesuffix(".py")
        if "." not in stem and entry.name.endswith(".py") and entry.is_file():
            files += _read(Path(entry.path), name if stem == "__init__" else f"{name}.{stem}")
        elif stem.isidentifier() and stem != "__pycache__" and entry.is_dir():
            files += _package(Path(entry.path), f"{name}.{stem}", depth + 1)
    if files and not any(file.module == name for file in files):
        yield SourceFile(path=os.fsencode(folder / "__init__.py"), module=name, is_package=True)
    yield from files


def _read(path: Path, name: str) -> Iterator[SourceFile]:
    """Yields one module's text with its current globals, or nothing if the file cannot be read."""
    file = SourceFile(path=os.fsencode(path), module=name, is_package=path.name == "__init__.py")
    module = sys.modules.get(name)
    spec = getattr(module, "__spec__", None)
    known_spec, text = _imported.get(path, (None, ""))
    if spec is None or spec is not known_spec:
        try:
            text = importlib.util.decode_source(path.read_bytes())
        except (OSError, SyntaxError, UnicodeError):
            return  # Python could not import it here either
        _imported[path] = spec, text
    file.text = text
    if module:
        file.settings.update(settings(module, _is_own))
    yield file


def _is_own(kind: type) -> bool:
    path = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return path is not None and not is_installed(path) and kind.__module__.partition(".")[0] not in OWN_PACKAGES


@functools.lru_cache(maxsize=4096)
def _imports_of(text: str) -> frozenset[str]:
    try:
        return frozenset(_imports(compile(text, "", "exec", dont_inherit=True)))
    except (SyntaxError, ValueError):
        return frozenset()  # this matters only if a worker imports the file, which then fails there


def _imports(code: types.CodeType) -> Iterator[str]:
    """Yields the top-level names that the code imports anywhere, even inside functions."""
    if _IMPORT_NAME in code.co_code[::2]:
        for instruction in dis.get_instructions(code):
            if instruction.opcode == _IMPORT_NAME and instruction.argval:
                yield instruction.argval.partition(".")[0]
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _imports(constant)
