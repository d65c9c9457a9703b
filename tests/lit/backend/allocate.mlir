// RUN: waferc-opt %s -p allocate | filecheck %s

// Code ends at 1000 + 3 * 32. c takes the place of a, which is dead by then.
// CHECK:      name = "w", {{.*}} address = 1096
// CHECK-NEXT: name = "a", {{.*}} address = 1496
// CHECK-NEXT: name = "b", {{.*}} address = 1896
// CHECK-NEXT: name = "c", {{.*}} address = 1496
fabric.target {runtime_bytes = 1000}
fabric.rect {name = "k", kind = "generic", x = 0, y = 0, width = 1, height = 1}
pe.program "k" {
  pe.buffer {name = "w", shape = [100], kind = "constant"}
  pe.buffer {name = "a", shape = [100]}
  pe.buffer {name = "b", shape = [100]}
  pe.buffer {name = "c", shape = [100]}
  pe.compute {operation = {op = "exp"}, inputs = ["w"], output = "a"}
  pe.compute {operation = {op = "exp"}, inputs = ["a"], output = "b"}
  pe.compute {operation = {op = "exp"}, inputs = ["b"], output = "c"}
}
