"""The wafers of a system are those that its phases need."""

from wafer_model.artifact.contents import Artifact
from wafer_model.errors import Fault


def check_system(artifact: Artifact) -> None:
    interface, phases = artifact.interface, len(artifact.phases)
    if interface.chained and (phases != interface.wafers or interface.host_steps):
        raise Fault(f"a chain of {interface.wafers} wafers needs a phase for each, and no host op")
    if interface.sharers > 1 and any(any(phase.buffers("state")) for phase in artifact.phases):
        raise Fault("wafers that share a batch keep no state, for only the store has all gradients")
