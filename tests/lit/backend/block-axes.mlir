// RUN: waferc-opt %s -p 'block-axes{longest=16}' | filecheck %s

// 95 elements become 12 blocks of 8. Each is summed alone, and then gets the totals before it.
// CHECK:     %[[BLOCKS:.*]] = nn.reshape {{.*}} : tensor<12x8xf32>
// CHECK:     %[[TOTALS:.*]] = nn.cumulative {{.*}} : tensor<12xf32>
// CHECK:     nn.pad %[[TOTALS]] {low = [1],
// CHECK:     %[[WITHIN:.*]] = nn.cumulative %[[BLOCKS]] {{.*}} : tensor<12x8xf32>
// CHECK:     nn.add {{.*}}, %[[WITHIN]]
// CHECK-NOT: nn.cumulative {{.*}} : tensor<95xf32>
// A short axis stays as it is.
// CHECK:     nn.cumulative %short {{.*}} : tensor<16xf32>
%long = nn.input {name = "long"} : tensor<95xf32>
%y = nn.cumulative %long {axis = 0, combine = "add"} : tensor<95xf32>
%short = nn.input {name = "short"} : tensor<16xf32>
%z = nn.cumulative %short {axis = 0, combine = "add"} : tensor<16xf32>
nn.output %y {name = "y"}
nn.output %z {name = "z"}
