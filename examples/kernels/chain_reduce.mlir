// Adds up 8 vectors of 64 words, one on each PE of a row.
//
// Each PE adds its own word to the one from the east and passes the sum west, so the words move
// as a pipeline. A hop costs 6 cycles: 2 up the ramp, 1 across the link, 2 down the ramp, 1 to add.
// The reduce takes 64 + 6 * 7 cycles, and one more for its end marker.

// With no start-up cost for an instruction, the trace shows the fabric's time alone.
fabric.target {name = "8x1", width = 8, height = 1, issue_cycles = 0}

fabric.rect @chain {kind = "generic", x = 0, y = 0, width = 8, height = 1}
pe.program @chain {
  %vectors = pe.buffer : !pe.tiles<8x64xf32, [{axis = "x", parts = 8, step = 1}, none]>
  %sum = pe.buffer : !pe.tiles<1x64xf32>
  pe.recv %vectors {color = 0}
  // A reduce over a split dimension leaves each PE with a partial result: here, its own vector.
  pe.compute %vectors into %sum {op = "reduce", combine = "add", axes = [0]}
  pe.reduce %sum {axis = "x", send_color = 2, recv_color = 3}
  pe.send %sum {color = 1}
}

fabric.rect @in {kind = "host", x = 8, y = 0, width = 1, height = 1}
pe.program @in {
  %vectors = pe.buffer {kind = "host"} : !pe.tiles<8x64xf32>
  pe.send %vectors {color = 0}
}
fabric.rect @out {kind = "host", x = -1, y = 0, width = 1, height = 1}
pe.program @out {
  %sum = pe.buffer {kind = "host"} : !pe.tiles<1x64xf32>
  pe.recv %sum {color = 1}
}

// A row is [x, y, width, height, color, rx, tx, swap], with north 1, east 2, south 4, west 8, ramp 16.
fabric.routes {name = "vectors", rows = [[1, 0, 7, 1, 0, 2, 24], [0, 0, 1, 1, 0, 2, 16]]}
fabric.routes {name = "partial sums", rows = [[1, 0, 7, 1, 2, 16, 8, 1], [0, 0, 7, 1, 3, 2, 16]]}
fabric.routes {name = "sum", rows = [[0, 0, 1, 1, 1, 16, 8]]}
