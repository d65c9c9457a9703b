// RUN: waferc-opt %s -p 'chunk-large-tensors{most-elements=128}' | filecheck %s

// The scores of two keys at a time are made, used and dropped, so the result stays where it is.
// CHECK:     nn.scan {count = 5, over = "chunks"} from "chunks"
// CHECK-NOT: tensor<3x10x10xf32>
// CHECK:     nn.exp {{.*}} : tensor<3x10x2xf32>
// CHECK-NOT: tensor<3x10x10xf32>
// CHECK:     nn.output
%x = nn.input {name = "x"} : tensor<3x10x2xf32>
%scores = nn.contract %x, %x {equation = "hqd,hkd->hqk"} : tensor<3x10x10xf32>
%shares = nn.exp %scores : tensor<3x10x10xf32>
%y = nn.contract %shares, %x {equation = "hqk,hkd->hqd"} : tensor<3x10x2xf32>
nn.output %y {name = "y"}
