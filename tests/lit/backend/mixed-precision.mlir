// RUN: waferc-opt %s -p 'mixed-precision{half="bfloat16"}' | filecheck %s

// The input narrows before its view, and the constant is stored as bits: 1.0 is 0x3F80.
// CHECK:      %[[X:.*]] = nn.narrow %x {half = "bfloat16"} : tensor<2x3xui16>
// CHECK-NEXT: %[[T:.*]] = nn.transpose %[[X]]
// CHECK-NEXT: %[[W:.*]] = nn.constant {values = [16256, 16384]} : tensor<2xui16>
// CHECK-NEXT: nn.contract %[[T]], %[[W]] {half = "bfloat16", equation = "mk,k->m"} : tensor<3xf32>
%x = nn.input {name = "x"} : tensor<2x3xf32>
%t = nn.transpose %x {perm = [1, 0]} : tensor<3x2xf32>
%w = nn.constant {values = [1.0, 2.0]} : tensor<2xf32>
%y = nn.contract %t, %w {equation = "mk,k->m"} : tensor<3xf32>
nn.output %y {name = "y"}
