// RUN: waferc-opt %s -p nn-fold-constants | filecheck %s

%x = nn.input {name = "x"} : tensor<2xf32>
%w = nn.constant {name = "w", values = [4.0, 9.0]} : tensor<2xf32>
%root = nn.sqrt %w : tensor<2xf32>
%same = nn.reshape %x {shape = [2]} : tensor<2xf32>
%y = nn.mul %same, %root : tensor<2xf32>
nn.output %y {name = "y"}

// CHECK:      %x = nn.input
// CHECK-NEXT: [[ROOT:%.*]] = nn.constant {name = "w", values = [2.0, 3.0]}
// CHECK-NEXT: nn.mul %x, [[ROOT]]
