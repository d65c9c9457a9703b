// RUN: waferc-opt %s -p nn-remove-dead-code | filecheck %s

%x = nn.input {name = "x"} : tensor<3xf32>
%unused = nn.input {name = "unused"} : tensor<3xf32>
%w = nn.constant {values = [2.0]} : tensor<f32>
%scaled = nn.mul %x, %w : tensor<3xf32>
%dead = nn.exp %scaled : tensor<3xf32>
%y = nn.neg %x : tensor<3xf32>
nn.output %y {name = "y"}

// CHECK:      nn.input {name = "x"}
// CHECK-NEXT: nn.input {name = "unused"}
// CHECK-NEXT: nn.neg
// CHECK-NEXT: nn.output
