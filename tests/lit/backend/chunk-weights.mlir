// RUN: waferc-opt %s -p 'chunk-weights{most_elements=400}' | filecheck %s

// 700 weights come in two pieces along the summed dimension.
// CHECK:      nn.slice %w {starts = [0, 0], limits = [35, 10]
// CHECK-NEXT: %[[A:.*]] = nn.contract
// CHECK:      nn.slice %w {starts = [35, 0], limits = [70, 10]
// CHECK-NEXT: %[[B:.*]] = nn.contract
// CHECK-NEXT: nn.add %[[A]], %[[B]]
%x = nn.input {name = "x"} : tensor<70xf32>
%w = nn.state {name = "w"} : tensor<70x10xf32>
%y = nn.contract %x, %w {equation = "k,kn->n"} : tensor<10xf32>
nn.output %y {name = "y"}
