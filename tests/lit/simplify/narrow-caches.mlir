// RUN: waferc-opt %s -p 'nn-narrow-caches{half="bfloat16"}' | filecheck %s

%keys = nn.state {name = "keys", values = [0.0, 0.0, 0.0, 0.0, 0.0, 0.0]} : tensor<3x2xf32>
%position = nn.input {name = "position"} : tensor<1xi32>
%key = nn.input {name = "key"} : tensor<1x2xf32>
%written = nn.scatter %keys, %position, %key {batch = 0, combine = "set"} : tensor<3x2xf32>
%scores = nn.contract %key, %written {equation = "bd,kd->bk"} : tensor<1x3xf32>
nn.update %keys, %written
nn.output %scores {name = "scores"}

// CHECK: nn.state {{.*}} : tensor<3x2xui16>
// CHECK: %[[ROW:.*]] = nn.narrow %key {half = "bfloat16"}
// CHECK: nn.scatter {{.*}}%[[ROW]]
// CHECK: nn.widen
