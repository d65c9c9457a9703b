"""What a script may ask about its job. It sees one input stream, however many workers read it."""

from typing import Any

from estimator_api.cluster.task import is_chief
from estimator_api.loop.messages import log


class ClusterConfig:
    """Only `num_csx` has a meaning here. `cs_ip` names a system, and `csrun_wse` starts workers."""

    def __init__(self, num_csx: int = 1, **settings: Any) -> None:
        self.num_csx = num_csx
        vars(self).update(settings)
        if unused := [name for name, value in settings.items() if value]:
            log.warning("ClusterConfig: these settings have no effect: %s", ", ".join(unused))


def is_master_ordinal(local: bool = False) -> bool:
    return is_chief()


def is_streamer() -> bool:
    return not is_chief()


def num_streamers() -> int:
    return 1


def get_streaming_rank() -> int:
    return 0


def get_streaming_batch_size(effective_batch_size: int, global_rank: int | None = None) -> int:
    return effective_batch_size
