// RUN: waferc-opt %s -p nn-factor-axes | filecheck %s

%x = nn.input {name = "x"} : tensor<5x1xf32>
%w = nn.constant {values = [1.0, 2.0, 3.0, 4.0, 5.0, 6.0]} : tensor<1x6xf32>
%flat = nn.contract %x, %w {equation = "bi,io->bo"} : tensor<5x6xf32>
%heads = nn.reshape %flat {shape = [5, 2, 3]} : tensor<5x2x3xf32>
%y = nn.tanh %heads : tensor<5x2x3xf32>
nn.output %y {name = "y"}

// CHECK:      %[[HEADS:.*]] = nn.{{contract|mul}} {{.*}} : tensor<5x2x3xf32>
// CHECK-NEXT: nn.tanh %[[HEADS]]
