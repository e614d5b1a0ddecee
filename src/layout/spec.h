#pragma once

#include <tessera/extend/spec.h>
