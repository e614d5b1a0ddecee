#pragma once

#include <cstdint>

namespace tessera::cpu {

// Leaves `Fault::index_out_of_range`, unless there is a fault already. Any thread may call it.
[[gnu::cold]] void report_out_of_range(std::int64_t index, std::int64_t bound);

}  // namespace tessera::cpu
