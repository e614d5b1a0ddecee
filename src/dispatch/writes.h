#pragma once

#include "src/dispatch/tensor_impl.h"

// Every write to an existing tensor goes through here.
namespace tessera {

// Throws if `target` is a view that had to be a copy.
void refuse_write_to_copy(const TensorImpl& target);

// Comes before every write, and lets those who still need the old values have them.
// Throws, on all ranks alike, if a write to `target` would be lost or would break the history.
void check_writable(const Tensor& target);

// Throws unless a result of this shape and dtype may be stored in `target`.
void check_fits(const TensorSpec& result, const Tensor& target);

// Whether a write to `target` changes some tensor's history, even if the value has none.
bool write_is_recorded(const Tensor& target);

// Stores `value` in `target`, whose layout and dtype stay.
void write(const Tensor& target, const Tensor& value);

// Takes note that a kernel has written a value straight into `target`.
void note_write(const Tensor& target, std::uint64_t lineage, bool is_rank_local);

}  // namespace tessera
