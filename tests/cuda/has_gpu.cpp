#include "src/array/backend.h"

int main() { return tessera::is_available(tessera::Device::cuda) ? 0 : 1; }
