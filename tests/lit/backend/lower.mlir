// RUN: waferc-opt %s -p lower | filecheck %s

// The summed loop goes into time, so each turn gathers one chunk of either operand. With
// `overlaps` a chunk is fetched a turn ahead, into the other of two slots.
// The view goes into the receiver's index map.
fabric.rect @rect$fc {kind = "fc", x = 0, y = 0, width = 2, height = 2}
%x = nn.input {name = "x"} : tensor<48xf32>
%r = nn.reshape %x {shape = [6, 8]} : tensor<6x8xf32>
%w = nn.constant : tensor<8x10xf32>
%y = kernel.group @fc kind "fc" on @rect$fc {
  %h = nn.contract %r, %w {equation = "mk,kn->mn"} from "dense" attributes {tiling = #kernel.tiling<{
    loops = [{axis = "y", parts = 2, step = 3}, {axis = "t", parts = 4, step = 2}, {axis = "x", parts = 2, step = 5}],
    held = [[{axis = "y", parts = 2, step = 3}, {axis = "x", parts = 2, step = 4}],
            [{axis = "y", parts = 2, step = 4}, {axis = "x", parts = 2, step = 5}]],
    overlaps = true}>} : tensor<6x10xf32>
  kernel.yield %h : tensor<6x10xf32>
}
nn.output %y {name = "y"}

// CHECK:      pe.flow @flow0
// CHECK:      pe.program @rect$fc {
// CHECK:        %g2 = pe.buffer {slots = 2} : !pe.tiles<6x8xf32, [{axis = "y", parts = 2, step = 3}, {axis = "t", parts = 4, step = 2}]>
// CHECK:        pe.recv %in0 {views = [{op = "reshape", shape = [6, 8]}], flow = @flow0}
// CHECK-NEXT:   pe.loop 4 {
// CHECK-NEXT:     pe.wait {token = "g2"}
// CHECK-NEXT:     pe.wait {token = "g3"}
// CHECK-NEXT:     pe.all_gather %in0 into %g2 {token = "g2", axis = "x", length = 2, prefetch = 1}
// CHECK-NEXT:     pe.all_gather %const1 into %g3 {token = "g3", axis = "y", length = 2, prefetch = 1}
// CHECK-NEXT:     pe.compute %g2, %g3 into %t4 {op = "contract", equation = "mk,kn->mn"} from "dense"
// CHECK-NEXT:   }
// CHECK-NEXT:   pe.send %t4 {flow = @flow1}
