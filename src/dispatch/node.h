#pragma once

#include <tessera/extend/node.h>

#include "src/dispatch/tensor_impl.h"
#include "src/layout/process.h"
