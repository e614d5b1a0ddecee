#pragma once

#include "src/array/queue.h"

namespace tessera::cpu {

// A queue with a thread of its own.
std::unique_ptr<Worker> make_worker();

}  // namespace tessera::cpu
