/* A double of as much of the CUDA runtime as a real PyTorch needs to allocate tensors, on the double
 * of the driver. It is preloaded over the real runtime. No kernel can run. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <string.h>

int cuInit(unsigned), cuDevicePrimaryCtxRetain(void **, int), cuCtxSetCurrent(void *), cuStreamSynchronize(void *);
int cuMemAlloc_v2(void **, size_t), cuMemFree_v2(void *), cuMemGetInfo_v2(size_t *, size_t *);

static __thread int last_error;

static void enter(void) {
    void *context;
    cuDevicePrimaryCtxRetain(&context, 0);
    cuCtxSetCurrent(context);
}

static int unsupported(void) { return 801; }

int cudaGetDeviceCount(int *count) { *count = 1; return cuInit(0); }
int cudaGetDevice(int *device) { *device = 0; return 0; }
int cudaSetDevice(int device) { return 0; }
int cudaDeviceSynchronize(void) { return 0; }
int cudaStreamSynchronize(void *stream) { return 0; }
int cudaDriverGetVersion(int *version) { *version = 13000; return 0; }
int cudaThreadExchangeStreamCaptureMode(int *mode) { return 0; }
int cudaStreamIsCapturing(void *stream, int *status) { *status = 0; return 0; }
int cudaStreamGetCaptureInfo(void *stream, int *status) { *status = 0; return 0; }
int cudaStreamGetCaptureInfo_v2(void *stream, int *status) { *status = 0; return 0; }
int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) { *least = 0; *greatest = -1; return 0; }
int cudaPeekAtLastError(void) { return last_error; }
int cudaGetLastError(void) { int error = last_error; last_error = 0; return error; }
int cudaMalloc(void **address, size_t bytes) { enter(); return last_error = cuMemAlloc_v2(address, bytes); }
/* It waits for the device, as the real one does. */
int cudaFree(void *address) { enter(); cuStreamSynchronize(NULL); return cuMemFree_v2(address); }
int cudaMemGetInfo(size_t *available, size_t *total) { enter(); return cuMemGetInfo_v2(available, total); }

/* The name, the memory's size and the compute capability, where CUDA 12 and 13 have them. */
static int describe(char *properties, int capability_at) {
    size_t available;
    memset(properties, 0, 512);
    strcpy(properties, "Double");
    *(int *)(properties + capability_at) = 9;
    return cuMemGetInfo_v2(&available, (size_t *)(properties + 288));
}
int cudaGetDeviceProperties_v2(char *properties, int device) { return describe(properties, 360); }
int cudaGetDeviceProperties(char *properties, int device) { return describe(properties, 360); }

int cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version, uint64_t flags, int *found) {
    *function = dlsym(RTLD_DEFAULT, name) ?: (void *)unsupported;
    if (found) *found = 0;
    return 0;
}
