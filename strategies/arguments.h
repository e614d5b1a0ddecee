#pragma once

#include <tessera/extend/arguments.h>
