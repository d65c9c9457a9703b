// RUN: waferc-opt %s -p nn-fuse-random-bits | filecheck %s

%key = nn.input {name = "key"} : tensor<ui32>
%count = nn.input {name = "count"} : tensor<8xui32>
%low = nn.threefry0 %key, %key, %key, %count : tensor<8xui32>
%high = nn.threefry1 %key, %key, %key, %count : tensor<8xui32>
%bits = nn.xor %high, %low : tensor<8xui32>
nn.output %bits {name = "bits"}

// CHECK:      %count = nn.input
// CHECK-NEXT: nn.random_bits %key, %key, %key, %count
// CHECK-NEXT: nn.output
