#!/usr/bin/env bash
# Writes the stubs beside the .proto files or, with --check, fails if the committed ones differ.
set -euo pipefail
cd "$(dirname "$0")"

# The oldest generator that we support: newer ones write stubs that refuse protobuf runtimes which TensorFlow allows.
# It needs an older protobuf than the project's environment has, so it gets its own.
generator=../.venv-protoc
if ! "$generator/bin/python" -c 'import grpc_tools' 2>/dev/null; then
  "${PYTHON:-python3}" -m venv "$generator"
  "$generator/bin/pip" install --quiet grpcio-tools==1.75.1
fi

out=.
if [ "${1:-}" = --check ]; then
  out=$(mktemp -d)
  trap 'rm -rf "$out"' EXIT
fi
"$generator/bin/python" -m grpc_tools.protoc -I. --python_out="$out" --pyi_out="$out" towerfeed_protos/v1/*.proto
"$generator/bin/python" -m grpc_tools.protoc -I. --grpc_python_out="$out" towerfeed_protos/v1/coordinator.proto

if [ "$out" != . ]; then
  diff -ru -x '*.proto' -x __init__.py -x __pycache__ towerfeed_protos/v1 "$out/towerfeed_protos/v1" ||
    { echo "The stubs do not match the .proto files. Run protos/generate.sh." >&2; exit 1; }
  echo "The stubs match the .proto files."
fi
