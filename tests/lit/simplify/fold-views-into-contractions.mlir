// RUN: waferc-opt %s -p nn-fold-views-into-contractions | filecheck %s

%x = nn.input {name = "x"} : tensor<2x3xf32>
%w = nn.input {name = "w"} : tensor<5x3xf32>
%wt = nn.transpose %w {perm = [1, 0]} : tensor<3x5xf32>
%product = nn.contract %x, %wt {equation = "mk,kn->mn"} from "dense" : tensor<2x5xf32>
%y = nn.transpose %product {perm = [1, 0]} from "later" : tensor<5x2xf32>
nn.output %y {name = "y"}

// CHECK:      %w = nn.input
// CHECK-NEXT: nn.contract %x, %w {equation = "mk,nk->nm"} from "dense" : tensor<5x2xf32>
// CHECK-NEXT: nn.output
