"""How a service is to be run."""

from dataclasses import dataclass

from towerfeed_protos.limits import MIB
from towerfeed_service.settings import Settings


@dataclass(frozen=True)
class Options:
    port: int = 0
    host: str = "127.0.0.1"
    workers: int | None = None  # as many as there are CPUs for
    cpus_per_worker: int = 1
    ray_address: str | None = None
    tls_cert: str | None = None
    tls_key: str | None = None
    cache_dir: str = "~/.cache/towerfeed"
    cache_gb: float = 100
    queue_mb: int = Settings.queue_bytes_max // MIB
    record_timeout_s: float = Settings.record_timeout_s
    no_worker_timeout_s: float = Settings.no_worker_timeout_s
    rejoin_timeout_s: float = Settings.rejoin_timeout_s

    @property
    def cache_bytes(self) -> int:
        return int(self.cache_gb * 1e9)

    def settings(self) -> Settings:
        return Settings(
            queue_bytes_max=self.queue_mb * MIB,
            record_timeout_s=self.record_timeout_s,
            no_worker_timeout_s=self.no_worker_timeout_s,
            rejoin_timeout_s=self.rejoin_timeout_s,
        )
