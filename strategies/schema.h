#pragma once

#include <tessera/extend/schema.h>
