#pragma once

#include <tessera/extend/local_call.h>

#include "collectives/summaries.h"
#include "src/dispatch/plan.h"
