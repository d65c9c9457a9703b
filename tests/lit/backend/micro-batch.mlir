// RUN: waferc-opt %s -p 'micro-batch{size=2}' | filecheck %s

// Each turn multiplies two samples, and the sums over them are added up.
// CHECK:      %[[TURN:.*]] = nn.scan {count = 3, over = "micro_batches"} from "micro-batches"
// CHECK:      %[[X:.*]] = nn.gather %{{.*}}, %[[TURN]] {{.*}} : tensor<2x3xf32>
// CHECK-NEXT: nn.contract %[[X]], %[[X]] {{.*}} : tensor<3x3xf32>
// CHECK-NEXT: nn.add
// CHECK-NEXT: %[[SUM:.*]] = nn.last
// CHECK-NEXT: nn.output %[[SUM]]
%x = nn.input {name = "x"} : tensor<6x3xf32>
%y = nn.contract %x, %x {equation = "ab,ac->bc"} : tensor<3x3xf32>
nn.output %y {name = "y"}
