"""Every tensor that the host hands on is in its memory by then, with the type expected."""

from wafer_model.artifact.contents import Artifact
from wafer_model.errors import Fault
from wafer_model.isa import DTYPES, TensorSpec, spec_of_array
from wafer_model.program.instructions import Recv, Send
from wafer_model.runtime.store import STATE_PREFIX, WAFER, StoreProgram, result_specs

_DECLARED = {None, "int64", "uint64", "float64", *DTYPES}


def _stored_results(program: StoreProgram, memory: dict[str, TensorSpec]) -> dict[str, TensorSpec]:
    try:
        return result_specs(program, memory)
    except KeyError as error:
        raise Fault(f"the store's program needs {error}, which nothing provides") from None


def check_interface(artifact: Artifact) -> None:
    interface = artifact.interface
    made = (port for step in interface.host_steps for port in step.outputs)
    for port in (*interface.inputs, *interface.outputs, *interface.absent, *made):
        if port.dtype not in DTYPES or port.declared not in _DECLARED:
            raise Fault(f"the tensor {port.name!r} has an unknown element type")
    memory = {port.name: TensorSpec(port.shape, port.dtype) for port in interface.inputs}
    memory |= {name: spec_of_array(array) for name, array in artifact.stored.items()}
    memory |= {port.name: TensorSpec(port.shape, port.dtype) for port in interface.absent}
    memory[WAFER] = TensorSpec((), "int32")
    memory |= _stored_results(interface.store.before, memory)

    def need(name: str, spec: TensorSpec | None, place: str) -> None:
        if name not in memory or spec not in (None, memory[name]):
            raise Fault(f"{place} needs {name!r} as {spec or 'an operand'}, which nothing provides")

    for number in range(len(artifact.phases) + 1):
        for step in interface.host_steps:
            if step.before == number:
                for name in step.inputs:
                    need(name, None, f"host op {step.layer!r}")
                memory |= {port.name: TensorSpec(port.shape, port.dtype) for port in step.outputs}
        for phase in artifact.phases[number : number + 1]:
            for (k, _), buffer in phase.host_buffers(Send):
                need(buffer.source, buffer.source_spec, f"host port {phase.kernels[k].name!r}")
            memory |= {buffer.source: buffer.source_spec for _, buffer in phase.host_buffers(Recv)}
    memory |= _stored_results(interface.store.collect, memory)
    for part, stack in interface.store.joins:
        need(part, None, f"the store's {stack!r}")
        memory[stack] = TensorSpec((interface.wafers, *memory[part].shape), memory[part].dtype)
    memory |= _stored_results(interface.store.after, memory)
    held = {*artifact.stored, *(port.name for port in interface.absent)}
    for state, value in interface.store.updates:
        if not state.startswith(STATE_PREFIX) or state not in held:
            raise Fault(f"the store updates {state!r}, which is not one of its states")
        need(value, memory[state], f"the update of {state!r}")
    if len(interface.results) != len(interface.outputs):
        raise Fault("the manifest must name one result for each output")
    for port, name in zip(interface.outputs, interface.results):
        need(name, TensorSpec(port.shape, port.dtype), f"output {port.name!r}")
