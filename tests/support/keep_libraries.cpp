// Open MPI unloads its components as it ends, after which LeakSanitizer could not tell that their
// leaks are theirs.
extern "C" int dlclose(void* /*library*/) { return 0; }
