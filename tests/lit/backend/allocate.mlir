// RUN: waferc-opt %s -p allocate | filecheck %s

// Code ends at 1000 + 4 * 32. b works in place on a. d cannot, since b is read again.
// CHECK:      name = "w", {{.*}} address = 1128
// CHECK-NEXT: name = "a", {{.*}} address = 1528
// CHECK-NEXT: name = "b", {{.*}} address = 1528
// CHECK-NEXT: name = "d", {{.*}} address = 1928
// CHECK-NEXT: name = "c", {{.*}} address = 1528
fabric.target {runtime_bytes = 1000}
fabric.rect {name = "k", kind = "generic", x = 0, y = 0, width = 1, height = 1}
pe.program "k" {
  pe.buffer {name = "w", shape = [100], kind = "constant"}
  pe.buffer {name = "a", shape = [100]}
  pe.buffer {name = "b", shape = [100]}
  pe.buffer {name = "d", shape = [100]}
  pe.buffer {name = "c", shape = [100]}
  pe.compute {operation = {op = "exp"}, inputs = ["w"], output = "a"}
  pe.compute {operation = {op = "exp"}, inputs = ["a"], output = "b"}
  pe.compute {operation = {op = "exp"}, inputs = ["b"], output = "d"}
  pe.compute {operation = {op = "add"}, inputs = ["b", "d"], output = "c"}
}
