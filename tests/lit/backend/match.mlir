// RUN: waferc-opt %s -p match | filecheck %s

// A product leads a group and takes its epilogue; loops that share a tensor share a dimension.
// CHECK:      kernel.group {name = "fc1", kind = "fc"}
// CHECK-NEXT: kernel.group {name = "fc2", kind = "fc"}
// CHECK:      nn.contract {{.*}} from "fc1" in #kernel.site<{group = "fc1", dims = [0, 1, 2]}>
// CHECK-NEXT: nn.tanh {{.*}} from "act" in #kernel.site<{group = "fc1", dims = [0, 2]}>
// A view gets no site: it will be the index map of a flow.
// CHECK-NEXT: nn.transpose {{.*}} from "turn" : tensor<30x20xf32>
// CHECK-NEXT: nn.contract {{.*}} from "fc2" in #kernel.site<{group = "fc2", dims = [0, 1, 2]}>
%x = nn.input {name = "x"} : tensor<20x40xf32>
%w = nn.constant : tensor<40x30xf32>
%h = nn.contract %x, %w {equation = "mk,kn->mn"} from "fc1" : tensor<20x30xf32>
%a = nn.tanh %h from "act" : tensor<20x30xf32>
%t = nn.transpose %a {perm = [1, 0]} from "turn" : tensor<30x20xf32>
%v = nn.constant : tensor<20x10xf32>
%y = nn.contract %t, %v {equation = "mk,kn->mn"} from "fc2" : tensor<30x10xf32>
nn.output %y {name = "y"}
