#include <tessera/dtype.h>

namespace tessera {

DType promote(DType a, DType b) {
  if (b < a) std::swap(a, b);  // The enumerators run from wide to narrow.
  if (a == f16 && b == bf16) return f32;
  if (a == i8 && b == u8) return i16;
  return a;
}

}  // namespace tessera
