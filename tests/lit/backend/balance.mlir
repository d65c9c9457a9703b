// RUN: waferc-opt %s -p balance | filecheck %s

// a -> b -> c, and a -> c. The skip is sent first, and waits at c for one step.
// CHECK:      pe.send %x {flow = @skip}
// CHECK-NEXT: pe.send %x {token = "ab", flow = @ab}
// CHECK:      %skipped = pe.buffer {slots = 2} : !pe.tiles<100xf32>
// CHECK:      pe.recv %y {flow = @bc}
// CHECK-NEXT: pe.recv %skipped {lead = 1, flow = @skip}
pe.flow @ab
pe.flow @bc
pe.flow @skip
fabric.flow @ab {bus = "0", lanes = 1, cycles = 100}
fabric.flow @bc {bus = "1", lanes = 1, cycles = 100}
fabric.flow @skip {bus = "2", lanes = 1, cycles = 100}
fabric.rect @a {kind = "generic", x = 0, y = 0, width = 1, height = 1}
pe.program @a {
  %w = pe.buffer {kind = "constant"} : !pe.tiles<100xf32>
  %x = pe.buffer : !pe.tiles<100xf32>
  pe.compute %w into %x {op = "tanh"}
  pe.send %x {flow = @ab}
  pe.send %x {flow = @skip}
}
fabric.rect @b {kind = "generic", x = 1, y = 0, width = 1, height = 1}
pe.program @b {
  %x = pe.buffer : !pe.tiles<100xf32>
  %y = pe.buffer : !pe.tiles<100xf32>
  pe.recv %x {flow = @ab}
  pe.compute %x into %y {op = "tanh"}
  pe.send %y {flow = @bc}
}
fabric.rect @c {kind = "generic", x = 2, y = 0, width = 1, height = 1}
pe.program @c {
  %skipped = pe.buffer : !pe.tiles<100xf32>
  %y = pe.buffer : !pe.tiles<100xf32>
  %z = pe.buffer : !pe.tiles<100xf32>
  pe.recv %skipped {flow = @skip}
  pe.recv %y {flow = @bc}
  pe.compute %skipped, %y into %z {op = "atan2"}
}
