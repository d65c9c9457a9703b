// RUN: waferc-opt %s -p nn-share-subexpressions | filecheck %s

%x = nn.input {name = "x"} : tensor<3xf32>
%keep = nn.constant {values = [0.9]} : tensor<f32>
%beta = nn.constant {values = [0.9]} : tensor<f32>
%a = nn.mul %x, %keep : tensor<3xf32>
%b = nn.mul %keep, %x : tensor<3xf32>
%c = nn.mul %x, %beta : tensor<3xf32>
%y = nn.concat %a, %b, %c {axis = 0} : tensor<9xf32>
nn.output %y {name = "y"}

// Equal floats are separate data.
// CHECK:      %a = nn.mul %x, %keep
// CHECK-NEXT: %c = nn.mul %x, %beta
// CHECK-NEXT: nn.concat %a, %a, %c
