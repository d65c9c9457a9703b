// C = A B on 2x2 PEs by SUMMA, for a 6x8 matrix A and an 8x10 matrix B.
//
// Each PE keeps a tile of all three. The summed dimension passes in 4 chunks of 2: in each turn a
// row of PEs shares a chunk of A's columns, a column of PEs shares a chunk of B's rows, and every
// PE adds their product to its tile of C. The next chunks travel meanwhile, into a second slot.

fabric.target {name = "2x2", width = 2, height = 2}

fabric.rect @summa {kind = "fc", x = 0, y = 0, width = 2, height = 2}
pe.program @summa {
  %A = pe.buffer : !pe.tiles<6x8xf32, [{axis = "y", parts = 2, step = 3}, {axis = "x", parts = 2, step = 4}]>
  %B = pe.buffer : !pe.tiles<8x10xf32, [{axis = "y", parts = 2, step = 4}, {axis = "x", parts = 2, step = 5}]>
  %C = pe.buffer : !pe.tiles<6x10xf32, [{axis = "y", parts = 2, step = 3}, {axis = "x", parts = 2, step = 5}]>
  // A split along "t" cuts a dimension into chunks, one for each turn. Two slots hold two chunks.
  %a = pe.buffer {slots = 2} : !pe.tiles<6x8xf32, [{axis = "y", parts = 2, step = 3}, {axis = "t", parts = 4, step = 2}]>
  %b = pe.buffer {slots = 2} : !pe.tiles<8x10xf32, [{axis = "t", parts = 4, step = 2}, {axis = "x", parts = 2, step = 5}]>
  pe.recv %A {color = 4}
  pe.recv %B {color = 4}
  pe.loop 4 {
    // This turn's chunks were sent for in the turn before, or ahead of the loop.
    pe.wait {token = "a"}
    pe.wait {token = "b"}
    // With a token, a transfer runs beside the instructions that follow it.
    pe.all_gather %A into %a {token = "a", axis = "x", length = 2, colors = [0], prefetch = 1}
    pe.all_gather %B into %b {token = "b", axis = "y", length = 2, colors = [2], prefetch = 1}
    // C is not cut into chunks, so the turns add up in it.
    pe.compute %a, %b into %C {op = "contract", equation = "mk,kn->mn"}
  }
  pe.send %C {color = 5}
}

fabric.rect @in {kind = "host", x = -1, y = 0, width = 1, height = 1}
pe.program @in {
  %A = pe.buffer {kind = "host"} : !pe.tiles<6x8xf32>
  %B = pe.buffer {kind = "host"} : !pe.tiles<8x10xf32>
  pe.send %A {color = 4}
  pe.send %B {color = 4}
}
fabric.rect @out {kind = "host", x = -1, y = 0, width = 1, height = 1}
pe.program @out {
  %C = pe.buffer {kind = "host"} : !pe.tiles<6x10xf32>
  pe.recv %C {color = 5}
}

// A row is [x, y, width, height, color, rx, tx, swap], with north 1, east 2, south 4, west 8, ramp 16.
fabric.routes {name = "A and B", rows = [[0, 0, 1, 1, 4, 8, 22], [1, 0, 1, 1, 4, 8, 20], [0, 1, 2, 1, 4, 1, 16]]}
// An all-gather merges towards the first PE of its line, and comes back on the color's twin.
fabric.routes {name = "chunks of A", rows = [[1, 0, 1, 2, 0, 16, 8], [0, 0, 1, 2, 0, 18, 18, 1], [1, 0, 1, 2, 1, 8, 16]]}
fabric.routes {name = "chunks of B", rows = [[0, 1, 2, 1, 2, 16, 1], [0, 0, 2, 1, 2, 20, 20, 1], [0, 1, 2, 1, 3, 1, 16]]}
fabric.routes {name = "C", rows = [[1, 0, 1, 2, 5, 16, 8], [0, 1, 1, 1, 5, 18, 1], [0, 0, 1, 1, 5, 22, 8]]}
