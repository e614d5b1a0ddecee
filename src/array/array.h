#pragma once

#include <tessera/extend/array.h>
