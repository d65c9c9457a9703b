// RUN: waferc-opt %s -p lower | filecheck %s

// A split sum needs a chain reduce; the view goes into the receiver's index map.
// CHECK:      pe.program "fc" {
// CHECK-NEXT:   pe.buffer {name = "in0", shape = [7], splits = [{axis = "x", parts = 2, step = 4}]}
// CHECK-NEXT:   pe.buffer {name = "const1", shape = [7, 9], splits = [{axis = "x", parts = 2, step = 4}, {axis = "y", parts = 3, step = 3}], kind = "constant"
// CHECK:        pe.recv {buffer = "in0", views = [{op = "reshape", shape = [7]}], flow = "flow0"}
// CHECK-NEXT:   pe.compute {operation = {op = "contract", equation = "k,kn->n"}, inputs = ["in0", "const1"], output = "t2", layer = "dense"}
// CHECK-NEXT:   pe.reduce {buffer = "t2", axis = "x"}
// CHECK-NEXT:   pe.send {buffer = "t2", flow = "flow1"}
// CHECK:      pe.program "host" {
kernel.tiling {group = "fc", kernel = "fc", x = [[0, 2]], y = [[1, 3]]}
fabric.rect {name = "fc", kind = "fc", x = 0, y = 0, width = 2, height = 3}
%x = nn.input {name = "x"} : tensor<1x7xf32>
%r = nn.reshape %x {shape = [7]} : tensor<7xf32>
%w = nn.constant : tensor<7x9xf32>
%y = kernel.group @fc kind "fc" {
  %h = nn.contract %r, %w {equation = "k,kn->n"} from "dense" attributes {dims = #kernel.dims<[0, 1]>} : tensor<9xf32>
  kernel.yield %h : tensor<9xf32>
}
nn.output %y {name = "y"}
