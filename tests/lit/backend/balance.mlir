// RUN: waferc-opt %s -p balance | filecheck %s

// a -> b -> c, and a -> c. The skip is sent first, and waits at c for one step.
// CHECK:      pe.send {buffer = "x", flow = "skip"}
// CHECK-NEXT: pe.send {token = "ab", buffer = "x", flow = "ab"}
// CHECK:      pe.buffer {name = "skipped", shape = [100], slots = 2}
// CHECK:      pe.recv {buffer = "y", flow = "bc"}
// CHECK-NEXT: pe.recv {buffer = "skipped", lead = 1, flow = "skip"}
fabric.flow {name = "ab", bus = "0", lanes = 1, cycles = 100}
fabric.flow {name = "bc", bus = "1", lanes = 1, cycles = 100}
fabric.flow {name = "skip", bus = "2", lanes = 1, cycles = 100}
fabric.rect {name = "a", kind = "generic", x = 0, y = 0, width = 1, height = 1}
pe.program "a" {
  pe.buffer {name = "w", shape = [100], kind = "constant"}
  pe.buffer {name = "x", shape = [100]}
  pe.compute {operation = {op = "tanh"}, inputs = ["w"], output = "x"}
  pe.send {buffer = "x", flow = "ab"}
  pe.send {buffer = "x", flow = "skip"}
}
fabric.rect {name = "b", kind = "generic", x = 1, y = 0, width = 1, height = 1}
pe.program "b" {
  pe.buffer {name = "x", shape = [100]}
  pe.buffer {name = "y", shape = [100]}
  pe.recv {buffer = "x", flow = "ab"}
  pe.compute {operation = {op = "tanh"}, inputs = ["x"], output = "y"}
  pe.send {buffer = "y", flow = "bc"}
}
fabric.rect {name = "c", kind = "generic", x = 2, y = 0, width = 1, height = 1}
pe.program "c" {
  pe.buffer {name = "skipped", shape = [100]}
  pe.buffer {name = "y", shape = [100]}
  pe.buffer {name = "z", shape = [100]}
  pe.recv {buffer = "skipped", flow = "skip"}
  pe.recv {buffer = "y", flow = "bc"}
  pe.compute {operation = {op = "atan2"}, inputs = ["skipped", "y"], output = "z"}
}
