// RUN: waferc-opt %s -p nn-fuse-siblings | filecheck %s

%x = nn.input {name = "x"} : tensor<5x1xf32>
%u = nn.constant {values = [1.0, 2.0, 3.0]} : tensor<1x3xf32>
%v = nn.constant {values = [4.0, 5.0, 6.0]} : tensor<1x3xf32>
%a = nn.contract %x, %u {equation = "bi,io->bo"} : tensor<5x3xf32>
%b = nn.contract %x, %v {equation = "bi,io->bo"} : tensor<5x3xf32>
%y = nn.mul %a, %b : tensor<5x3xf32>
nn.output %y {name = "y"}

// CHECK:     nn.contract %x, {{.*}} : tensor<5x2x3xf32>
// CHECK-NOT: nn.contract
