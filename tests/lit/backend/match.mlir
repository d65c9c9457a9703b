// RUN: waferc-opt %s -p match | filecheck %s

// A product leads a group and takes its epilogue.
// CHECK:      %[[A:.*]] = kernel.group @fc1 kind "fc" {
// CHECK-NEXT:   nn.contract {{.*}} from "fc1"
// CHECK-NEXT:   %a = nn.tanh {{.*}} from "act"
// CHECK-NEXT:   kernel.yield %a : tensor<20x30xf32>
// CHECK-NEXT: }
// A view is in no group: it will be the index map of a flow.
// CHECK-NEXT: nn.transpose %[[A]] {perm = [1, 0]} from "turn" : tensor<30x20xf32>
// CHECK-NEXT: kernel.group @fc2 kind "fc" {
// CHECK-NEXT:   nn.contract {{.*}} from "fc2"
%x = nn.input {name = "x"} : tensor<20x40xf32>
%w = nn.constant : tensor<40x30xf32>
%h = nn.contract %x, %w {equation = "mk,kn->mn"} from "fc1" : tensor<20x30xf32>
%a = nn.tanh %h from "act" : tensor<20x30xf32>
%t = nn.transpose %a {perm = [1, 0]} from "turn" : tensor<30x20xf32>
%v = nn.constant : tensor<20x10xf32>
%y = nn.contract %t, %v {equation = "mk,kn->mn"} from "fc2" : tensor<30x10xf32>
nn.output %y {name = "y"}
