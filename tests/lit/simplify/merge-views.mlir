// RUN: waferc-opt %s -p nn-merge-views | filecheck %s

%x = nn.input {name = "x"} : tensor<3x20xf32>
%a = nn.transpose %x {perm = [1, 0]} : tensor<20x3xf32>
%b = nn.transpose %a {perm = [1, 0]} : tensor<3x20xf32>
%c = nn.slice %b {starts = [0, 2], limits = [3, 20], strides = [1, 2]} : tensor<3x9xf32>
%y = nn.slice %c {starts = [1, 1], limits = [3, 9], strides = [1, 3]} : tensor<2x3xf32>
nn.output %y {name = "y"}

// CHECK:      %x = nn.input
// CHECK-NEXT: nn.slice %x {starts = [1, 4], limits = [3, 17], strides = [1, 6]}
// CHECK-NEXT: nn.output
