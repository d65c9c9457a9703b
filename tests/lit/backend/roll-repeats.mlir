// RUN: waferc-opt %s -p roll-repeats | filecheck %s

// Three layers become one, which takes its weight from a stack.
// CHECK:     %[[TURN:.*]] = nn.scan {count = 3} from "layer*"
// CHECK:     %[[X:.*]] = nn.carry %[[TURN]]
// CHECK:     %[[STACK:.*]] = nn.constant {{.*}} : tensor<3x9x9xf32>
// CHECK:     %[[W:.*]] = nn.gather %[[STACK]], %[[TURN]]
// CHECK:     nn.contract %[[X]], %[[W]]
// CHECK-NOT: nn.contract
// CHECK:     %[[Y:.*]] = nn.last %[[X]]
// CHECK:     nn.output %[[Y]]
%x0 = nn.input {name = "x"} : tensor<9xf32>
%w0 = nn.constant : tensor<9x9xf32>
%w1 = nn.constant : tensor<9x9xf32>
%w2 = nn.constant : tensor<9x9xf32>
%x1 = nn.contract %x0, %w0 {equation = "a,ab->b"} from "layer0" : tensor<9xf32>
%x2 = nn.contract %x1, %w1 {equation = "a,ab->b"} from "layer1" : tensor<9xf32>
%x3 = nn.contract %x2, %w2 {equation = "a,ab->b"} from "layer2" : tensor<9xf32>
nn.output %x3 {name = "y"}
