// RUN: waferc-opt %s -p nn-choose-layouts | filecheck %s

%x = nn.input {name = "x"} : tensor<2x6x3xf32>
%first = nn.transpose %x {perm = [0, 2, 1]} : tensor<2x3x6xf32>
%bias = nn.constant {values = [1.0, 2.0, 3.0]} : tensor<1x3x1xf32>
%sum = nn.add %first, %bias : tensor<2x3x6xf32>
%pooled = nn.pool %sum {window = [1, 1, 2], strides = [1, 1, 2], dilations = [1, 1, 1], combine = "max"} : tensor<2x3x3xf32>
%last = nn.transpose %pooled {perm = [0, 2, 1]} : tensor<2x3x3xf32>
nn.output %last {name = "y"}

// CHECK:      %x = nn.input
// CHECK-NEXT: [[BIAS:%.*]] = nn.constant {values = [1.0, 2.0, 3.0]} : tensor<1x1x3xf32>
// CHECK-NEXT: [[SUM:%.*]] = nn.add %x, [[BIAS]] : tensor<2x6x3xf32>
// CHECK-NEXT: nn.pool [[SUM]] {window = [1, 2, 1], strides = [1, 2, 1]
// CHECK-NEXT: nn.output
