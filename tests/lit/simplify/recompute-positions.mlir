// RUN: waferc-opt %s -p nn-recompute-positions | filecheck %s

%x = nn.input {name = "x"} : tensor<16xf32>
%position = nn.state {name = "position", values = [3.0]} : tensor<f32>
%rates = nn.constant {name = "rates"} : tensor<16xf32>
%w = nn.constant {name = "w"} : tensor<16x16xf32>
%angles = nn.mul %position, %rates : tensor<16xf32>
%sines = nn.sin %angles : tensor<16xf32>
%first = nn.mul %x, %sines from "first" : tensor<16xf32>
%again = nn.add %first, %sines from "first" : tensor<16xf32>
%h = nn.contract %again, %w {equation = "k,kn->n"} from "dense" : tensor<16xf32>
%second = nn.mul %h, %sines from "second" : tensor<16xf32>
nn.output %second {name = "y"}

// CHECK:     %[[ONE:.*]] = nn.sin %{{.*}} from "first"
// CHECK-NOT: nn.sin
// CHECK:     nn.add %{{.*}}, %[[ONE]]
// CHECK:     nn.contract
// CHECK:     %[[TWO:.*]] = nn.sin %{{.*}} from "second"
// CHECK:     nn.mul %{{.*}}, %[[TWO]] from "second"
