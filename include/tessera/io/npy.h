#pragma once

#include <tessera/io/stored.h>
#include <tessera/tensor.h>

/// NumPy's `.npy` files. Each rank reads and writes only its own slices.
///
/// With a mesh, all its members make the call, and it fails on all of them or on none. Without one
/// it concerns only the rank that makes it.
namespace tessera {

/// The shape and dtype in a file's header, checked against the file's size.
StoredTensor describe_npy(const std::string& path);

/// A new tensor, plain unless `layout` has a mesh. Reads versions 1 to 3, in C or Fortran order and
/// in either byte order. Objects, records, strings and complex numbers are refused.
Tensor load_npy(const std::string& path, const Layout& layout = {}, const LoadOptions& options = {},
                CallSite site = CallSite::here());

/// Writes `tensor` in a folder that exists and that the ranks share. The file appears whole or not
/// at all. NumPy has no bf16, so that is written as f32, which holds it exactly.
void save_npy(const std::string& path, const Tensor& tensor, CallSite site = CallSite::here());

}  // namespace tessera
