#pragma once

#include "src/array/kernel.h"
#include "src/dispatch/left_out.h"

// A selective build puts this in front of each source whose ops it leaves out. Their typed calls
// remain, so that programs link; their kernels and gradients lose their only user and are dropped.
// NOLINTNEXTLINE(readability-identifier-naming): it stands in for the function.
#define implement(name, ...) implement(name, {.composite = refuse_left_out})
