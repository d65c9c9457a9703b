// y = A x on 3x2 PEs, for a 4x6 matrix A. Each PE holds a 2x2 tile of A.
//
// x is multicast to all six PEs, and each keeps the two elements of its column. Partial sums then
// travel west along each row, and column 0 sends y out.

fabric.target {name = "3x2", width = 3, height = 2}

fabric.rect @gemv {kind = "fc", x = 0, y = 0, width = 3, height = 2}
pe.program @gemv {
  // One split for each dimension: A's rows go down the y axis, and its columns along x.
  %A = pe.buffer {kind = "constant", values = [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24]}
      : !pe.tiles<4x6xf32, [{axis = "y", parts = 2, step = 2}, {axis = "x", parts = 3, step = 2}]>
  // x is not split along y, so both rows of PEs hold copies.
  %x = pe.buffer : !pe.tiles<6xf32, [{axis = "x", parts = 3, step = 2}]>
  %y = pe.buffer : !pe.tiles<4xf32, [{axis = "y", parts = 2, step = 2}]>
  pe.recv %x {color = 0}
  // Each PE multiplies its own tiles. Leave the reduce out, and the verifier will say that y
  // still holds partial results.
  pe.compute %A, %x into %y {op = "contract", equation = "mn,n->m"}
  pe.reduce %y {axis = "x", send_color = 2, recv_color = 3}
  // y is not split along x, so only column 0 sends.
  pe.send %y {color = 1}
}

fabric.rect @in {kind = "host", x = -1, y = 0, width = 1, height = 1}
pe.program @in {
  %x = pe.buffer {kind = "host"} : !pe.tiles<6xf32>
  pe.send %x {color = 0}
}
fabric.rect @out {kind = "host", x = -1, y = 0, width = 1, height = 1}
pe.program @out {
  %y = pe.buffer {kind = "host"} : !pe.tiles<4xf32>
  pe.recv %y {color = 1}
}

// A row is [x, y, width, height, color, rx, tx, swap], with north 1, east 2, south 4, west 8, ramp 16.
// Several bits in tx multicast: along the top row, with a copy to the ramp and a copy south.
fabric.routes {name = "x", rows = [[0, 0, 2, 1, 0, 8, 22], [2, 0, 1, 1, 0, 8, 20], [0, 1, 3, 1, 0, 1, 16]]}
// Each PE sends west on color 2. Its router swaps that to color 3, on which the neighbour listens.
fabric.routes {name = "partial sums", rows = [[1, 0, 2, 2, 2, 16, 8, 1], [0, 0, 2, 2, 3, 2, 16]]}
// Several bits in rx merge, in turn: first (0, 0)'s own words, then those from the south.
fabric.routes {name = "y", rows = [[0, 0, 1, 1, 1, 20, 8], [0, 1, 1, 1, 1, 16, 1]]}
