// y = A x + b on one PE, for a 4x3 matrix A. Start here.
//
//   host --color 0--> PE (0, 0) --color 1--> host

// A fabric of one PE. Every other constant is that of a WSE-2.
fabric.target {name = "one PE", width = 1, height = 1}

// A kernel is a rectangle of PEs and the program that they all run once a step.
fabric.rect {name = "gemv", kind = "fc", x = 0, y = 0, width = 1, height = 1}
pe.program "gemv" {
  // Constants are loaded with the program. Addresses are filled in for you.
  pe.buffer {name = "A", shape = [4, 3], kind = "constant", values = [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12]}
  pe.buffer {name = "b", shape = [4], kind = "constant", values = [0.5, 0.5, 0.5, 0.5]}
  pe.buffer {name = "x", shape = [3]}
  pe.buffer {name = "Ax", shape = [4]}
  pe.buffer {name = "y", shape = [4]}
  pe.recv {buffer = "x", color = 0}
  pe.compute {operation = {op = "contract", equation = "mn,n->m"}, inputs = ["A", "x"], output = "Ax"}
  pe.compute {operation = {op = "add"}, inputs = ["Ax", "b"], output = "y"}
  pe.send {buffer = "y", color = 1}
}

// The host has ports just off the west (x = -1) and east edges, at every 16th row from row 0.
// A host buffer's name is the name of the input or output.
fabric.rect {name = "in", kind = "host", x = -1, y = 0, width = 1, height = 1}
pe.program "in" {
  pe.buffer {name = "x", shape = [3], kind = "host"}
  pe.send {buffer = "x", color = 0}
}
fabric.rect {name = "out", kind = "host", x = 1, y = 0, width = 1, height = 1}
pe.program "out" {
  pe.buffer {name = "y", shape = [4], kind = "host"}
  pe.recv {buffer = "y", color = 1}
}

// No instruction names its partner: only the routes say who talks to whom.
// A row is [x, y, width, height, color, rx, tx], with north 1, east 2, south 4, west 8, ramp 16.
fabric.routes {name = "x: from the west, down the ramp", rows = [[0, 0, 1, 1, 0, 8, 16]]}
fabric.routes {name = "y: up the ramp, to the east", rows = [[0, 0, 1, 1, 1, 16, 2]]}
