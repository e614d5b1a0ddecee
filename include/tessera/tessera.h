#pragma once

/// Tensors, ops, gradients and layers. The other headers are included by name.

#include <tessera/autograd.h>
#include <tessera/collectives.h>
#include <tessera/compile.h>
#include <tessera/distribution.h>
#include <tessera/factories.h>
#include <tessera/gradients.h>
#include <tessera/memory.h>
#include <tessera/nn.h>
#include <tessera/ops/attention.h>
#include <tessera/ops/convolution.h>
#include <tessera/ops/factorization.h>
#include <tessera/ops/indexing.h>
#include <tessera/ops/losses.h>
#include <tessera/ops/matmul.h>
#include <tessera/ops/normalization.h>
#include <tessera/ops/norms.h>
#include <tessera/ops/pointwise.h>
#include <tessera/ops/reductions.h>
#include <tessera/ops/scan.h>
#include <tessera/ops/selection.h>
#include <tessera/ops/softmax.h>
#include <tessera/ops/views.h>
#include <tessera/random.h>
#include <tessera/run.h>
#include <tessera/tensor.h>
