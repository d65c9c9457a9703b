// y = A x + b on one PE, for a 4x3 matrix A. Start here.
//
//   host --color 0--> PE (0, 0) --color 1--> host

// A fabric of one PE. Every other constant is that of a WSE-2.
fabric.target {name = "one PE", width = 1, height = 1}

// A kernel is a rectangle of PEs and the program that they all run once a step.
fabric.rect @gemv {kind = "fc", x = 0, y = 0, width = 1, height = 1}
pe.program @gemv {
  // Constants are loaded with the program. Addresses are filled in for you.
  %A = pe.buffer {kind = "constant", values = [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12]}
      : !pe.tiles<4x3xf32>
  %b = pe.buffer {kind = "constant", values = [0.5, 0.5, 0.5, 0.5]}
      : !pe.tiles<4xf32>
  %x = pe.buffer : !pe.tiles<3xf32>
  %Ax = pe.buffer : !pe.tiles<4xf32>
  %y = pe.buffer : !pe.tiles<4xf32>
  pe.recv %x {color = 0}
  pe.compute %A, %x into %Ax {op = "contract", equation = "mn,n->m"}
  pe.compute %Ax, %b into %y {op = "add"}
  pe.send %y {color = 1}
}

// The host has ports just off the west (x = -1) and east edges, at every 16th row from row 0.
// A host buffer's name is the name of the input or output.
fabric.rect @in {kind = "host", x = -1, y = 0, width = 1, height = 1}
pe.program @in {
  %x = pe.buffer {kind = "host"} : !pe.tiles<3xf32>
  pe.send %x {color = 0}
}
fabric.rect @out {kind = "host", x = 1, y = 0, width = 1, height = 1}
pe.program @out {
  %y = pe.buffer {kind = "host"} : !pe.tiles<4xf32>
  pe.recv %y {color = 1}
}

// No instruction names its partner: only the routes say who talks to whom.
// A row is [x, y, width, height, color, rx, tx], with north 1, east 2, south 4, west 8, ramp 16.
fabric.routes {name = "x: from the west, down the ramp", rows = [[0, 0, 1, 1, 0, 8, 16]]}
fabric.routes {name = "y: up the ramp, to the east", rows = [[0, 0, 1, 1, 1, 16, 2]]}
