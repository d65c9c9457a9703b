// RUN: waferc-opt %s -p recompute | filecheck %s

// The first loop keeps its carry in place of a larger tensor, and the second works that out again.
// CHECK-NOT: tensor<3x4x4xf32>
// CHECK:     %[[KEPT:.*]] = nn.last {{.*}} : tensor<3x4xf32>
// CHECK:     %[[X:.*]] = nn.gather %[[KEPT]]
// CHECK:     nn.contract %[[X]], %[[X]] {{.*}} from "outer (recomputed)"
%x0 = nn.input {name = "x"} : tensor<4xf32>
%zero = nn.constant {values = [0.0]} : tensor<f32>
%blank = nn.broadcast %zero {shape = [3, 4, 4]} : tensor<3x4x4xf32>
%turn = nn.scan {count = 3} : tensor<i32>
%x = nn.carry %turn, %x0 : tensor<4xf32>
%rows = nn.carry %turn, %blank : tensor<3x4x4xf32>
%outer = nn.contract %x, %x {equation = "a,b->ab"} from "outer" : tensor<4x4xf32>
%more = nn.scatter %rows, %turn, %outer {batch = 0, combine = "set"} : tensor<3x4x4xf32>
%next = nn.tanh %x : tensor<4xf32>
%stack = nn.last %rows, %more : tensor<3x4x4xf32>
%y0 = nn.last %x, %next : tensor<4xf32>
%later = nn.scan {count = 3} : tensor<i32>
%y = nn.carry %later, %y0 : tensor<4xf32>
%item = nn.gather %stack, %later {batch = 0} : tensor<4x4xf32>
%z = nn.contract %y, %item {equation = "a,ab->b"} : tensor<4xf32>
%result = nn.last %y, %z : tensor<4xf32>
nn.output %result {name = "y"}
