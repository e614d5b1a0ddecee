#pragma once

#include "src/verify/values.h"

// Factors are not unique, so they are judged by what they must satisfy. These throw if they do not.
namespace tessera::verify {

// `got` and `want` hold U, S and Vh.
void expect_svd_of(const Values& matrix, const std::vector<Values>& got,
                   const std::vector<Values>& want, const Tolerance& tolerance);

// `got` and `want` hold Q and R.
void expect_qr_of(const Values& matrix, const std::vector<Values>& got,
                  const std::vector<Values>& want, const Tolerance& tolerance);

}  // namespace tessera::verify
