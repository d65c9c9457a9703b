// RUN: waferc-opt %s -p nn-write-caches-in-place,nn-merge-views | filecheck %s

%at = nn.input {name = "at"} : tensor<i32>
%row = nn.input {name = "row"} : tensor<2x4xf32>
%cache = nn.state {name = "cache"} : tensor<2x9x4xf32>
%table = nn.transpose %cache {perm = [1, 0, 2]} : tensor<9x2x4xf32>
%written = nn.scatter %table, %at, %row {batch = 0, combine = "set"} : tensor<9x2x4xf32>
%new = nn.transpose %written {perm = [1, 0, 2]} : tensor<2x9x4xf32>
nn.update %cache, %new
nn.output %new {name = "y"}

// CHECK-NOT: nn.transpose
// CHECK:     %[[NEW:.*]] = nn.scatter %cache, {{.*}}batch = 1{{.*}} : tensor<2x9x4xf32>
// CHECK-NOT: nn.transpose
// CHECK:     nn.update %cache, %[[NEW]]
