/* Launches kernels as CUDA's own libraries do: through an entry point that it looks up once, and keeps. */
#include <dlfcn.h>

typedef int launch_t(void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void *, void *, void *);

static launch_t *volatile kept;

int launch(void *function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
           unsigned shared, void *stream, void *arguments, void *extra) {
    if (!kept) kept = dlsym(dlopen("libcuda.so.1", RTLD_LAZY), "cuLaunchKernel");
    return kept(function, gx, gy, gz, bx, by, bz, shared, stream, arguments, extra);
}

int is_wrapped(void) { return kept != dlsym(dlopen("libcuda.so.1", RTLD_LAZY), "cuLaunchKernel"); }
