"""The `towerfeed` command."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from towerfeed_deploy.options import Options
from towerfeed_protos.channels import DEFAULT_PORT
from towerfeed_protos.errors import Error

# Typer's own tracebacks can show local variables, and one of them is the token.
app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.callback()
def _about() -> None:
    """An input service whose stream of batches depends only on the data, the pipeline and the seed."""


@app.command()
def serve(
    port: Annotated[int, typer.Option(min=0, max=65535, help="The coordinator's port.")] = DEFAULT_PORT,
    host: Annotated[str, typer.Option(help="The address to listen on; 0.0.0.0 lets other hosts in.")] = Options.host,
    workers: Annotated[int | None, typer.Option(min=1, show_default="as many as there are CPUs for")] = None,
    cpus_per_worker: Annotated[int, typer.Option(min=1, help="Also each worker's threads.")] = Options.cpus_per_worker,
    ray_address: Annotated[str | None, typer.Option(show_default="a private cluster on this host")] = None,
    token_file: Annotated[
        Path | None,
        typer.Option(help="Made if missing. TOWERFEED_TOKEN overrides it.", show_default="~/.towerfeed/token"),
    ] = None,
    tls_cert: Annotated[Path | None, typer.Option(help="A PEM certificate for the name that trainers use.")] = None,
    tls_key: Annotated[Path | None, typer.Option(help="Its PEM key.")] = None,
    cache_dir: Annotated[str, typer.Option(help="For indexes and inflated shards, on each host.")] = Options.cache_dir,
    cache_gb: Annotated[float, typer.Option(min=0.0001, help="The cache's budget on each host.")] = Options.cache_gb,
    queue_mb: Annotated[int, typer.Option(min=1, help="Rows that each worker may hold.")] = Options.queue_mb,
    record_timeout: Annotated[
        float, typer.Option(min=1, help="Seconds after which a record counts as hung.")
    ] = Options.record_timeout_s,
    no_worker_timeout: Annotated[
        float, typer.Option(min=1, help="Seconds that jobs wait when there is no worker.")
    ] = Options.no_worker_timeout_s,
) -> None:
    """Run the service until SIGTERM or Ctrl-C."""
    from towerfeed_deploy.serve import serve_in_foreground

    options = Options(
        port=port,
        host=host,
        workers=workers,
        cpus_per_worker=cpus_per_worker,
        ray_address=ray_address,
        tls_cert=str(tls_cert) if tls_cert else None,
        tls_key=str(tls_key) if tls_key else None,
        cache_dir=cache_dir,
        cache_gb=cache_gb,
        queue_mb=queue_mb,
        record_timeout_s=record_timeout,
        no_worker_timeout_s=no_worker_timeout,
    )
    serve_in_foreground(options, token_file)


@app.command()
def demo() -> None:
    """Train a small model on generated JPEGs, with 2 workers and 2 trainers of 2 towers each."""
    from towerfeed._demo.run import run

    run()


def main() -> None:
    try:
        app(prog_name="towerfeed")
    except Error as error:
        sys.exit(f"{type(error).__name__}: {error}")
