#pragma once

#include <tessera/extend/rule.h>
