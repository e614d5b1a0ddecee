#pragma once

/// Starts the function in which a shared library defines its ops for `tessera --load`:
///
///     TESSERA_PLUGIN { ts::define_op({...}); }
///
/// What it throws is reported, which is not so in the initialiser of a global variable.
#define TESSERA_PLUGIN extern "C" [[gnu::visibility("default")]] void tessera_define_ops()

/// A program that links such a library calls this itself.
TESSERA_PLUGIN;
