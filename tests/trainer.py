"""A trainer process for tests: `python -m tests.trainer ORDERS`. It prints a line of JSON for each step."""

import json
import sys
import warnings

import towerfeed
from tests import streams


def main(pipeline, arguments, feed, lockstep=False):
    warnings.simplefilter("ignore")
    try:
        with towerfeed.connect() as service, service.feed(getattr(streams, pipeline)(*arguments), **feed) as batches:
            for batch in batches:
                print(json.dumps(streams.summary(batch)), flush=True)
                if lockstep:
                    sys.stdin.readline()
    except towerfeed.Error as error:
        print(json.dumps({"error": type(error).__name__, "message": str(error)}), flush=True)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
