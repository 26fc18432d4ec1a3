"""The process behind `towerfeed.local`. Its orders come on standard input, never on the command line."""

import contextlib
import dataclasses
import json
import os
import sys

from towerfeed_deploy.options import Options
from towerfeed_deploy.scratch import Scratch
from towerfeed_deploy.serve import serve


def main() -> None:
    orders = json.load(sys.stdin)
    os.set_inheritable(orders["reply"], False)

    def reply(**fields: object) -> None:
        with contextlib.suppress(OSError):
            os.write(orders["reply"], json.dumps(fields).encode() + b"\n")

    scratch = Scratch()
    options = Options(**orders["options"])
    serve(
        dataclasses.replace(options, cache_dir=options.cache_dir or str(scratch.path / "cache")),
        orders["token"],
        scratch,
        on_ready=lambda port, *_: reply(port=port),
        on_error=lambda error: reply(error=str(error)),
        # Not the end of a pipe, which the parent's forks would hold open.
        wanted=lambda: os.getppid() == orders["parent"],
    )


if __name__ == "__main__":
    main()
