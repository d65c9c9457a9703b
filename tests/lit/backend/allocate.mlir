// RUN: waferc-opt %s -p allocate | filecheck %s

// Code ends at 1000 + 4 * 32. b works in place on a. d cannot, since b is read again.
// CHECK:      %w = pe.buffer {{.*}}address = 1128
// CHECK-NEXT: %a = pe.buffer {{.*}}address = 1528
// CHECK-NEXT: %b = pe.buffer {{.*}}address = 1528
// CHECK-NEXT: %d = pe.buffer {{.*}}address = 1928
// CHECK-NEXT: %c = pe.buffer {{.*}}address = 1528
fabric.target {runtime_bytes = 1000}
fabric.rect @k {kind = "generic", x = 0, y = 0, width = 1, height = 1}
pe.program @k {
  %w = pe.buffer {kind = "constant"} : !pe.tiles<100xf32>
  %a = pe.buffer : !pe.tiles<100xf32>
  %b = pe.buffer : !pe.tiles<100xf32>
  %d = pe.buffer : !pe.tiles<100xf32>
  %c = pe.buffer : !pe.tiles<100xf32>
  pe.compute %w into %a {op = "exp"}
  pe.compute %a into %b {op = "exp"}
  pe.compute %b into %d {op = "exp"}
  pe.compute %b, %d into %c {op = "add"}
}
