// RUN: waferc-opt %s -p flatten-stacks | filecheck %s

// The stack is flattened once, and each turn gives its row the matrix's shape.
// CHECK:      nn.state {{.*}} : tensor<3x4x4xf32>
// CHECK:      nn.reshape {{.*}} : tensor<3x16xf32>
// CHECK:      %[[ROW:.*]] = nn.gather {{.*}} : tensor<16xf32>
// CHECK-NEXT: nn.reshape %[[ROW]] {{.*}} : tensor<4x4xf32>
%0 = nn.input {name = "x"} : tensor<2x4xf32>
%1 = nn.state {name = "w"} : tensor<3x4x4xf32>
%2 = nn.scan {count = 3} : tensor<i32>
%3 = nn.carry %2, %0 : tensor<2x4xf32>
%4 = nn.gather %1, %2 {batch = 0} : tensor<4x4xf32>
%5 = nn.contract %3, %4 {equation = "ab,bc->ac"} : tensor<2x4xf32>
%6 = nn.last %3, %5 : tensor<2x4xf32>
nn.output %6 {name = "y"}
