// RUN: waferc-opt %s -p nn-swap-halves | filecheck %s

%x = nn.input {name = "x"} : tensor<3x6xf32>
%first = nn.slice %x {starts = [0, 0], limits = [3, 3], strides = [1, 1]} : tensor<3x3xf32>
%second = nn.slice %x {starts = [0, 3], limits = [3, 6], strides = [1, 1]} : tensor<3x3xf32>
%negated = nn.neg %second : tensor<3x3xf32>
%y = nn.concat %negated, %first {axis = 1} : tensor<3x6xf32>
nn.output %y {name = "y"}

// CHECK:     %[[PAIRS:.*]] = nn.reshape %x {shape = [3, 2, 3]}
// CHECK:     nn.reverse %[[PAIRS]] {axes = [1]}
// CHECK-NOT: nn.concat
