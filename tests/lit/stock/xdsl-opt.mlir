// RUN: xdsl-opt %s -p cse,dce | filecheck %s
// RUN: xdsl-opt %s -p cse,canonicalize | filecheck %s --check-prefix FOLDED
// RUN: xdsl-opt %s -p 'nn-share-subexpressions,nn-remove-dead-code,match,place{effort=0}' | filecheck %s --check-prefix OURS
// RUN: xdsl-opt %s -p cse,dce --print-op-generic | waferc-opt | filecheck %s --check-prefix GENERIC

%x = nn.input {name = "x"} : tensor<4xf32>
%unused = nn.input {name = "unused"} : tensor<4xf32>
%w = nn.constant {values = [1.0, 4.0, 9.0, 16.0]} : tensor<4xf32>
%root = nn.sqrt %w : tensor<4xf32>
%a = nn.mul %x, %root from "first" : tensor<4xf32>
%b = nn.mul %x, %root from "second" : tensor<4xf32>
%c = nn.add %x, %root : tensor<4xf32>
%dead = nn.exp %c : tensor<4xf32>
%low = nn.pad %a {low = [1], high = [0], interior = [0]} : tensor<5xf32>
%high = nn.pad %b {low = [0], high = [1], interior = [0]} : tensor<5xf32>
%y = nn.sub %low, %high : tensor<5xf32>
nn.output %y {name = "y"}

// CHECK:      %x = nn.input
// CHECK-NEXT: %unused = nn.input
// CHECK-NEXT: %w = nn.constant
// CHECK-NEXT: %root = nn.sqrt %w
// CHECK-NEXT: %a = nn.mul %x, %root from "first"
// CHECK-NEXT: %low = nn.pad %a
// CHECK-NEXT: %high = nn.pad %a
// CHECK-NEXT: %y = nn.sub %low, %high
// CHECK-NEXT: nn.output %y

// FOLDED:      %unused = nn.input
// FOLDED-NEXT: [[ROOT:%.*]] = nn.constant {values = [1.0, 2.0, 3.0, 4.0]}
// FOLDED-NEXT: nn.mul %x, [[ROOT]]

// OURS:     kernel.group
// OURS-NOT: nn.exp
// OURS:     fabric.rect

// GENERIC:      %a = nn.mul %x, %root
// GENERIC-NEXT: %low = nn.pad %a {low = [1], high = [0], interior = [0]}
