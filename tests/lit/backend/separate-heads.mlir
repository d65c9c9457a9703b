// RUN: waferc-opt %s -p separate-heads | filecheck %s

// The product gives the heads at once. Its weight is reshaped, and not its result.
// CHECK:      %[[W:.*]] = nn.input {name = "w"} : tensor<5x6xf32>
// CHECK-NEXT: nn.reshape %[[W]] {{.*}} : tensor<5x2x3xf32>
// CHECK-NEXT: nn.contract {{.*}} : tensor<7x2x3xf32>
// CHECK-NEXT: nn.contract {{.*}} : tensor<2x7x7xf32>
%x = nn.input {name = "x"} : tensor<7x5xf32>
%w = nn.input {name = "w"} : tensor<5x6xf32>
%flat = nn.contract %x, %w {equation = "tf,fe->te"} : tensor<7x6xf32>
%heads = nn.reshape %flat {shape = [7, 2, 3]} : tensor<7x2x3xf32>
%scores = nn.contract %heads, %heads {equation = "qhd,khd->hqk"} : tensor<2x7x7xf32>
nn.output %scores {name = "y"}
