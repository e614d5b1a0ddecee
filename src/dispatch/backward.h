#pragma once

#include <tessera/extend/backward.h>

#include "src/dispatch/node.h"
#include "src/dispatch/op.h"
#include "src/dispatch/plan.h"
