#pragma once

#include <tessera/extend/storage.h>
