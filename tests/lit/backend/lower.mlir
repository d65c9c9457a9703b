// RUN: waferc-opt %s -p lower | filecheck %s

// The summed loop goes into time, so each turn gathers one chunk of either operand. With
// `overlaps` a chunk is fetched a turn ahead, into the other of two slots.
// The view goes into the receiver's index map.
fabric.rect {name = "fc", kind = "fc", x = 0, y = 0, width = 2, height = 2}
%x = nn.input {name = "x"} : tensor<48xf32>
%r = nn.reshape %x {shape = [6, 8]} : tensor<6x8xf32>
%w = nn.constant : tensor<8x10xf32>
%y = kernel.group @fc kind "fc" on @fc {
  %h = nn.contract %r, %w {equation = "mk,kn->mn"} from "dense" attributes {tiling = #kernel.tiling<{
    loops = [{axis = "y", parts = 2, step = 3}, {axis = "t", parts = 4, step = 2}, {axis = "x", parts = 2, step = 5}],
    held = [[{axis = "y", parts = 2, step = 3}, {axis = "x", parts = 2, step = 4}],
            [{axis = "y", parts = 2, step = 4}, {axis = "x", parts = 2, step = 5}]],
    overlaps = true}>} : tensor<6x10xf32>
  kernel.yield %h : tensor<6x10xf32>
}
nn.output %y {name = "y"}

// CHECK:      pe.buffer {name = "g2", {{.*}} {axis = "t", parts = 4, step = 2}], slots = 2}
// CHECK:      pe.recv {buffer = "in0", views = [{op = "reshape", shape = [6, 8]}], flow = "flow0"}
// CHECK-NEXT: pe.loop {turns = 4}
// CHECK-NEXT: pe.wait {token = "g2"}
// CHECK-NEXT: pe.wait {token = "g3"}
// CHECK-NEXT: pe.all_gather {token = "g2", buffer = "g2", axis = "x", source = "in0", length = 2, prefetch = 1}
// CHECK-NEXT: pe.all_gather {token = "g3", buffer = "g3", axis = "y", source = "const1", length = 2, prefetch = 1}
// CHECK-NEXT: pe.compute {{.*}} inputs = ["g2", "g3"], output = "t4", layer = "dense"}
// CHECK-NEXT: pe.end
