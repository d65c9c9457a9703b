// RUN: waferc-opt %s -p mixed-precision | filecheck %s

// CHECK: %[[NARROW:.*]] = nn.narrow %w {{.*}}: tensor<3x4x4x
// CHECK: %[[ITEM:.*]] = nn.gather %[[NARROW]], %turn
// CHECK: nn.contract %{{.*}}, %[[ITEM]]
%x0 = nn.input {name = "x"} : tensor<4xf32>
%w = nn.state {name = "w"} : tensor<3x4x4xf32>
%turn = nn.scan {count = 3} : tensor<i32>
%x = nn.carry %turn, %x0 : tensor<4xf32>
%item = nn.gather %w, %turn {batch = 0} : tensor<4x4xf32>
%y = nn.contract %x, %item {equation = "a,ab->b"} : tensor<4xf32>
%result = nn.last %x, %y : tensor<4xf32>
nn.output %result {name = "y"}
