// RUN: waferc-opt %s -p route | filecheck %s

// The rows of one kernel hold what the columns of the other need: two lanes, and no second leg.
// CHECK: pe.send {buffer = "w", {{(color = [0-9]+, )?}}flow = "f"}
// CHECK: pe.recv {buffer = "v", {{(color = [0-9]+, )?}}flow = "f"}
// CHECK: fabric.flow {name = "f", bus = "bus0", lanes = 2,
// CHECK: fabric.routes {name = "bus0", rows = [[0, 0, 1, 1, 0, 16, 2, 0, 0], [1, 0, 1, 1, 0, 8, 4, 1, 0],
fabric.target {width = 3, height = 3}
fabric.rect {name = "a", kind = "generic", x = 0, y = 0, width = 1, height = 2}
pe.program "a" {
  pe.buffer {name = "w", shape = [400], splits = [{axis = "y", parts = 2, step = 200}], kind = "constant"}
  pe.send {buffer = "w", flow = "f"}
}
fabric.rect {name = "b", kind = "generic", x = 1, y = 2, width = 2, height = 1}
pe.program "b" {
  pe.buffer {name = "v", shape = [400], splits = [{axis = "x", parts = 2, step = 200}]}
  pe.recv {buffer = "v", flow = "f"}
}
