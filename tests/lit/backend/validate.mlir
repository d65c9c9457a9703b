// RUN: not waferc-opt %s -p validate 2>&1 | filecheck %s

// CHECK:      the model has 2 problems:
// CHECK-NEXT:   input 'x': its size is unknown. Pin it.
// CHECK-NEXT:   node 'odd' (Mystery): no PE can run it. Replace it, or pass --allow-host
nn.problem {place = "input 'x'", cause = "its size is unknown", remedy = "Pin it"}
%x = nn.input {name = "y"} : tensor<4xf32>
%y = nn.host %x {op_type = "Mystery", reason = "no PE can run it", model = ""} from "odd" : tensor<4xf32>
nn.output %y {name = "z"}
