#pragma once

/// All of Tessera, with what it takes to add ops, modes and wrapper tensors.

#include <tessera/extend/check.h>
#include <tessera/extend/custom_op.h>
#include <tessera/extend/mode.h>
#include <tessera/extend/plugin.h>
#include <tessera/extend/wrapper.h>
#include <tessera/modes.h>
#include <tessera/tessera.h>
