// RUN: waferc-opt %s -p route | filecheck %s

// The rows of one kernel hold what the columns of the other need: two lanes, and no second leg.
// CHECK: pe.send %w {{{(color = [0-9]+, )?}}flow = @f}
// CHECK: pe.recv %v {{{(color = [0-9]+, )?}}flow = @f}
// CHECK: fabric.flow @f {bus = "bus0", lanes = 2,
// CHECK: fabric.routes {name = "bus0", rows = [[0, 0, 1, 1, 0, 16, 2, 0, 0], [1, 0, 1, 1, 0, 8, 4, 1, 0],
fabric.target {width = 3, height = 3}
pe.flow @f
fabric.rect @a {kind = "generic", x = 0, y = 0, width = 1, height = 2}
pe.program @a {
  %w = pe.buffer {kind = "constant"} : !pe.tiles<400xf32, [{axis = "y", parts = 2, step = 200}]>
  pe.send %w {flow = @f}
}
fabric.rect @b {kind = "generic", x = 1, y = 2, width = 2, height = 1}
pe.program @b {
  %v = pe.buffer : !pe.tiles<400xf32, [{axis = "x", parts = 2, step = 200}]>
  pe.recv %v {flow = @f}
}
