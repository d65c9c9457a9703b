// RUN: waferc-opt %s -p place | filecheck %s

// 96,000 bytes of weights fit only if all three PEs share them.
// CHECK:      kernel.group @fc kind "fc" on @rect$fc attributes {price = {{.*}}} {
// CHECK-NEXT:   nn.contract {{.*}} #kernel.tiling<{loops = [{{.*}}{axis = "x", parts = 3,
// CHECK:      fabric.rect @rect$fc {kind = "fc", x = 0, y = 0, width = 3, height = 1}
fabric.target {width = 3, height = 1}
%x = nn.input {name = "x"} : tensor<200xf32>
%w = nn.constant : tensor<200x120xf32>
%y = kernel.group @fc kind "fc" {
  %h = nn.contract %x, %w {equation = "k,kn->n"} : tensor<120xf32>
  kernel.yield %h : tensor<120xf32>
}
nn.output %y {name = "y"}
