#pragma once

#include <tessera/extend/op.h>

#include "src/dispatch/tensor_impl.h"
#include "strategies/catalog.h"
