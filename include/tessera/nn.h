#pragma once

/// Layers, parallel styles and optimizers.

#include <tessera/nn/attention.h>
#include <tessera/nn/clipping.h>
#include <tessera/nn/layers.h>
#include <tessera/nn/module.h>
#include <tessera/nn/optimizers.h>
#include <tessera/nn/parallel.h>
#include <tessera/nn/parameters.h>
