// RUN: waferc-opt %s -p nn-fold-scales | filecheck %s

%x = nn.input {name = "x"} : tensor<3x2xf32>
%w = nn.constant {name = "w", values = [1.0, 2.0, 3.0, 4.0]} : tensor<2x2xf32>
%mean = nn.constant {values = [1.0, 2.0]} : tensor<1x2xf32>
%scale = nn.constant {values = [10.0, 100.0]} : tensor<1x2xf32>
%product = nn.contract %x, %w {equation = "mk,kn->mn"} from "dense" : tensor<3x2xf32>
%centred = nn.sub %product, %mean from "norm" : tensor<3x2xf32>
%y = nn.mul %centred, %scale from "norm" : tensor<3x2xf32>
nn.output %y {name = "y"}

// CHECK:      [[BIAS:%.*]] = nn.constant {values = [-10.0, -200.0]}
// CHECK-NEXT: [[W:%.*]] = nn.constant {name = "w", values = [10.0, 200.0, 30.0, 400.0]}
// CHECK-NEXT: [[PRODUCT:%.*]] = nn.contract %x, [[W]] {{.*}} from "dense"
// CHECK-NEXT: nn.add [[PRODUCT]], [[BIAS]] from "norm"
// CHECK-NEXT: nn.output
