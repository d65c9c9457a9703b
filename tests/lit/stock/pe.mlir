// RUN: xdsl-opt %s -p cse,dce --print-op-generic | waferc-opt | filecheck %s

// Stock passes drop a window that nothing uses, and keep buffers and instructions that look alike.
// CHECK:      %a = pe.buffer : !pe.tiles<8xf32>
// CHECK-NEXT: %b = pe.buffer : !pe.tiles<8xf32>
// CHECK-NEXT: %shares = pe.buffer : !pe.tiles<8xf32>
// CHECK-NEXT: %from = pe.window %a : !pe.tiles<8xf32, [{axis = "t", parts = 2, step = 4}]>
// CHECK-NEXT: %to = pe.window %b :
// CHECK-NEXT: pe.recv %a through %shares {spread = {axis = "x", send_color = 2, recv_color = 3}}
// CHECK-NEXT: pe.loop 2 {
// CHECK-NEXT:   pe.compute %from into %to {op = "exp"} from "layer"
// CHECK-NEXT: }
// CHECK-NEXT: pe.recv %a sending %b {own = {everyone = true, flow = @back}, flow = @back}
// CHECK-NEXT: pe.send %a
// CHECK-NEXT: pe.send %a
pe.flow @back
fabric.rect @k {kind = "generic", x = 0, y = 0, width = 2, height = 1}
pe.program @k {
  %a = pe.buffer : !pe.tiles<8xf32>
  %b = pe.buffer : !pe.tiles<8xf32>
  %shares = pe.buffer : !pe.tiles<8xf32>
  %unused = pe.window %a : !pe.tiles<8xf32, [{axis = "x", parts = 2, step = 4}]>
  %from = pe.window %a : !pe.tiles<8xf32, [{axis = "t", parts = 2, step = 4}]>
  %to = pe.window %b : !pe.tiles<8xf32, [{axis = "t", parts = 2, step = 4}]>
  pe.recv %a through %shares {spread = {axis = "x", send_color = 2, recv_color = 3}}
  pe.loop 2 {
    pe.compute %from into %to {op = "exp"} from "layer"
  }
  pe.recv %a sending %b {own = {everyone = true, flow = @back}, flow = @back}
  pe.send %a
  pe.send %a
}
