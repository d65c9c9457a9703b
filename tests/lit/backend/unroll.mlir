// RUN: waferc-opt %s -p unroll | filecheck %s

// Each turn reads its row by a slice, and the rows that it writes are joined once.
// CHECK-NOT: nn.scan
// CHECK:     nn.slice %xs {starts = [0, 0],
// CHECK:     nn.tanh
// CHECK:     nn.slice %xs {starts = [1, 0],
// CHECK:     nn.tanh
// CHECK:     %[[ROWS:.*]] = nn.concat {{.*}} : tensor<2x3xf32>
// CHECK:     nn.output %[[ROWS]]
%xs = nn.input {name = "xs"} : tensor<2x3xf32>
%turn = nn.scan {count = 2} : tensor<i32>
%rows = nn.carry %turn, %xs : tensor<2x3xf32>
%x = nn.gather %xs, %turn {batch = 0} : tensor<3xf32>
%y = nn.tanh %x : tensor<3xf32>
%more = nn.scatter %rows, %turn, %y {batch = 0, combine = "set"} : tensor<2x3xf32>
%ys = nn.last %rows, %more : tensor<2x3xf32>
nn.output %ys {name = "ys"}
