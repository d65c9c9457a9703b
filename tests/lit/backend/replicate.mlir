// RUN: waferc-opt %s -p 'replicate{count=2}' | filecheck %s

// Each replica sums its half of the batch, and then their sums are added.
// CHECK:      nn.slice {{.*}}starts = [0, 0], limits = [2, 3]{{.*}} : tensor<2x3xf32>
// CHECK-NEXT: nn.slice {{.*}}starts = [2, 0], limits = [4, 3]{{.*}} replica 1 : tensor<2x3xf32>
// CHECK-NEXT: %[[A:.*]] = nn.reduce {{.*}}} : tensor<1x3xf32>
// CHECK-NEXT: %[[B:.*]] = nn.reduce {{.*}} replica 1 : tensor<1x3xf32>
// CHECK-NEXT: nn.add %[[A]], %[[B]] : tensor<1x3xf32>
%x = nn.input {name = "x"} : tensor<4x3xf32>
%y = nn.reduce %x {combine = "add", axes = [0]} : tensor<1x3xf32>
nn.output %y {name = "y"}
