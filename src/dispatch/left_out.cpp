#include "src/dispatch/left_out.h"

namespace tessera {

Tensors refuse_left_out(const Call& call) {
  fail(
      "this build of Tessera leaves out the op '{0}': add {0} to TESSERA_OPS, or empty that list, "
      "and build again",
      call.op.name());
}

}  // namespace tessera
