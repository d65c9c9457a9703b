// RUN: waferc-opt %s -p nn-sink-broadcasts | filecheck %s

%x = nn.input {name = "x"} : tensor<5x4xf32>
%row = nn.input {name = "row"} : tensor<4x1xf32>
%wide = nn.broadcast %row {shape = [4, 5]} : tensor<4x5xf32>
%powers = nn.exp %wide from "gate" : tensor<4x5xf32>
%turned = nn.transpose %powers {perm = [1, 0]} : tensor<5x4xf32>
%y = nn.add %x, %turned : tensor<5x4xf32>
nn.output %y {name = "y"}

// CHECK:      %row = nn.input
// CHECK-NEXT: [[POWERS:%.*]] = nn.exp %row from "gate" : tensor<4x1xf32>
// CHECK-NEXT: [[TURNED:%.*]] = nn.transpose [[POWERS]] {{.*}} : tensor<1x4xf32>
// CHECK-NEXT: nn.add %x, [[TURNED]] : tensor<5x4xf32>
// CHECK-NEXT: nn.output
