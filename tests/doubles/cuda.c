/* A double of libcuda: two devices that each run one operation at a time, in real time.
 * A kernel's first argument is its length in nanoseconds. */
#define _GNU_SOURCE
#include "device.h"
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

enum { OK = 0, OUT_OF_MEMORY = 2, NOT_INITIALIZED = 3, NO_CONTEXT = 201, NOT_READY = 600, DEVICES = 2, GRAPH_NODES = 1024, BLOCKS = 4096 };
static const uint64_t CAPACITY = 24ull << 30, CONTEXT_BYTES = 500 << 20;

struct context { int device, retained; uint64_t free_at; };
struct graph { int size; struct operation nodes[GRAPH_NODES]; };
struct stream { struct graph *capture; };

void (*double_on_operation)(const struct operation *);
void (*double_on_call)(uint32_t, const void *, const int *, void *, uint32_t);
int double_has_graphs, double_has_slow_launches, double_lacks_times;
long double_callbacks;

static struct context contexts[DEVICES] = {{.device = 0}, {.device = 1}};
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static atomic_uint correlations;
static int initialized;
static __thread struct context *current, *pushed;

uint64_t double_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return now.tv_sec * 1000000000ull + now.tv_nsec;
}

static void enter(uint32_t callback_id, const void *arguments, uint32_t correlation) {
    if (double_on_call) double_on_call(callback_id, arguments, NULL, current, correlation);
}

static int leave(uint32_t callback_id, const void *arguments, int status) {
    if (double_on_call) double_on_call(callback_id, arguments, &status, current, 0);
    return status;
}

static void begin_launch(uint32_t callback_id, const void *arguments) { enter(callback_id, arguments, ++correlations); }

static void run(struct operation operation) {
    pthread_mutex_lock(&lock);
    uint64_t now = double_now(), length = operation.end;
    operation.start = current->free_at > now ? current->free_at : now;
    current->free_at = operation.end = operation.start + length;
    operation.device = current->device;
    pthread_mutex_unlock(&lock);
    if (double_on_operation) double_on_operation(&operation);
}

static int sleep_until(uint64_t time) {
    struct timespec until = {time / 1000000000, time % 1000000000};
    while (clock_nanosleep(CLOCK_REALTIME, TIMER_ABSTIME, &until, NULL)) {}
    return OK;
}

int cuInit(unsigned flags) {
    if (getenv("DOUBLE_CUDA_ERROR")) return atoi(getenv("DOUBLE_CUDA_ERROR"));
    const char *injection = getenv("CUDA_INJECTION64_PATH");
    if (!initialized && injection) {
        int (*initialize)(void) = dlsym(dlopen(injection, RTLD_NOW), "InitializeInjection");
        if (!initialize || initialize() != 1) return 999;
    }
    initialized = 1;
    return OK;
}

int cuDeviceGetCount(int *count) { *count = DEVICES; return initialized ? OK : NOT_INITIALIZED; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return OK; }
/* It has virtual memory, unless it stands for a vGPU that has not. */
int cuDeviceGetAttribute(int *value, int attribute, int device) {
    *value = (attribute == 102 || attribute == 103) && !getenv("DOUBLE_NO_VIRTUAL_MEMORY");
    return OK;
}
int cuDeviceGetUuid(unsigned char *uuid, int device) {
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    memset(uuid, 0xa0 + (visible ? atoi(visible + 2 * device) : device), 16);
    return OK;
}
int cuDevicePrimaryCtxRetain(struct context **context, int device) {
    *context = &contexts[device];
    __sync_fetch_and_add(&contexts[device].retained, 1);
    return OK;
}
int cuDevicePrimaryCtxRelease_v2(int device) { __sync_fetch_and_sub(&contexts[device].retained, 1); return OK; }
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) { *active = contexts[device].retained > 0; return OK; }
int cuCtxGetCurrent(struct context **context) {
    enter(304, &context, 0);
    *context = current;
    return leave(304, &context, initialized ? OK : NOT_INITIALIZED);
}
int cuCtxSetCurrent(struct context *context) { current = context; return OK; }
int cuCtxPushCurrent_v2(struct context *context) { pushed = current; current = context; return OK; }
int cuCtxPopCurrent_v2(struct context **context) { *context = current; current = pushed; return OK; }
int cuCtxGetId(struct context *context, uint64_t *id) { *id = context->device + 1; return OK; }
int cuCtxSynchronize(void) { enter(17, NULL, 0); return leave(17, NULL, sleep_until(current->free_at)); }
int cuThreadExchangeStreamCaptureMode(int *mode) { return OK; }

int cuModuleLoadData(void **module, const void *image) { *module = &lock; return OK; }
int cuModuleUnload(void *module) { return OK; }
int cuModuleGetFunction(char **function, void *module, const char *name) {
    enter(23, &function, 0);
    *function = strdup(name);
    return leave(23, &function, OK);
}

int cuStreamCreate(struct stream **stream, unsigned flags) { *stream = calloc(1, sizeof **stream); return OK; }
int cuStreamDestroy_v2(struct stream *stream) { free(stream); return OK; }
int cuStreamSynchronize(struct stream *stream) { enter(126, &stream, 0); return leave(126, &stream, sleep_until(current->free_at)); }
int cuStreamIsCapturing(struct stream *stream, int *status) { *status = stream && stream->capture; return OK; }
int cuStreamBeginCapture_v2(struct stream *stream, int mode) {
    enter(539, &stream, 0);
    stream->capture = calloc(1, sizeof(struct graph));
    double_has_graphs = 1;
    return leave(539, &stream, OK);
}
int cuStreamEndCapture(struct stream *stream, struct graph **graph) {
    enter(497, &stream, 0);
    *graph = stream->capture;
    stream->capture = NULL;
    return leave(497, &stream, OK);
}
int cuGraphInstantiateWithFlags(struct graph **executable, struct graph *graph, uint64_t flags) { *executable = graph; return OK; }

int cuLaunchKernel(const char *name, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
                   unsigned shared, struct stream *stream, void **arguments, void **extra) {
    if (!current) return NO_CONTEXT;
    struct { const char *function; unsigned dimensions[7]; } launch = {name, {gx, gy, gz, bx, by, bz, shared}};
    begin_launch(307, &launch);
    struct operation kernel = {.name = name, .end = strcmp(name, "canary") ? *(uint64_t *)arguments[0] : 1000};
    if (stream && stream->capture) stream->capture->nodes[stream->capture->size++] = kernel;
    else run(kernel);
    /* A real launch takes this long, and other threads act meanwhile. */
    for (uint64_t until = double_now() + 5000; double_has_slow_launches && double_now() < until;) {}
    return leave(307, &launch, OK);
}

int cuGraphDestroy(struct graph *graph) { return OK; }
int cuGraphExecDestroy(struct graph *graph) { return OK; }

int cuGraphLaunch(struct graph *graph, struct stream *stream) {
    begin_launch(514, &graph);
    for (int node = 0; node < graph->size; node++) run(graph->nodes[node]);
    return leave(514, &graph, OK);
}

/* One memory for both devices. The processes that the double of NVML lists as "held1" take their part.
 * Processes that name one file in DOUBLE_CARD share it. */
static struct { uint64_t address, bytes; } blocks[BLOCKS];
static atomic_ulong own_taken, *taken = &own_taken, next_address = 1ull << 40;

__attribute__((constructor)) static void share_card(void) {
    int file = getenv("DOUBLE_CARD") ? open(getenv("DOUBLE_CARD"), O_RDWR | O_CREAT, 0600) : -1;
    if (file >= 0 && !ftruncate(file, sizeof *taken)) taken = mmap(NULL, sizeof *taken, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
}

int cuDeviceTotalMem_v2(size_t *bytes, int device) { *bytes = CAPACITY; return OK; }

int cuMemGetInfo_v2(size_t *available, size_t *total) {
    FILE *file = getenv("DOUBLE_NVML") ? fopen(getenv("DOUBLE_NVML"), "r") : NULL;
    uint64_t value, others = 0;
    for (char key[64]; file && fscanf(file, "%63s %lu", key, &value) == 2;) others += strcmp(key, "0.held1") ? 0 : value;
    if (file) fclose(file);
    *total = CAPACITY;
    *available = CAPACITY - CONTEXT_BYTES - others - *taken;
    return OK;
}

static int take(uint64_t *address, size_t bytes) {
    size_t available, total;
    int status = OUT_OF_MEMORY;
    pthread_mutex_lock(&lock);
    cuMemGetInfo_v2(&available, &total);
    for (int place = 0; place < BLOCKS && status && bytes <= available; place++) {
        if (blocks[place].address) continue;
        blocks[place].address = *address = next_address;
        blocks[place].bytes = bytes;
        next_address += (bytes + (2 << 20)) >> 21 << 21;
        *taken += bytes;
        status = OK;
    }
    pthread_mutex_unlock(&lock);
    return status;
}

int cuMemRelease(uint64_t address) {
    pthread_mutex_lock(&lock);
    for (int place = 0; place < BLOCKS; place++) {
        if (blocks[place].address != address) continue;
        *taken -= blocks[place].bytes;
        blocks[place].address = blocks[place].bytes = 0;
    }
    pthread_mutex_unlock(&lock);
    return OK;
}

int cuMemAlloc_v2(uint64_t *address, size_t bytes) {
    const void *arguments[] = {address, (void *)bytes};
    enter(243, arguments, 0);
    return leave(243, arguments, take(address, bytes));
}

int cuMemFree_v2(uint64_t address) {
    enter(245, &address, 0);
    return leave(245, &address, cuMemRelease(address));
}

/* For PyTorch's expandable segments. A handle is a block's address. */
int cuMemCreate(uint64_t *handle, size_t bytes) { return take(handle, bytes); }
int cuMemAddressReserve(uint64_t *address, size_t bytes) { *address = atomic_fetch_add(&next_address, bytes); return OK; }
#define RETURNS(status, name) int name(void) { return status; }
RETURNS(OK, cuMemAddressFree) RETURNS(OK, cuMemMap) RETURNS(OK, cuMemUnmap) RETURNS(OK, cuMemSetAccess)
/* PyTorch wants to find these before it will describe a failure. */
RETURNS(801, cuMemGetAllocationGranularity) RETURNS(801, cuMemExportToShareableHandle)
RETURNS(801, cuMemImportFromShareableHandle) RETURNS(801, cuGetErrorString)

int cuMemcpyHtoD_v2(uint64_t to, const void *from, size_t bytes) {
    const void *arguments[] = {(void *)to, from, (void *)bytes};
    begin_launch(276, arguments);
    run((struct operation){.bytes = bytes, .end = 1000 + bytes / 10});
    return leave(276, arguments, sleep_until(current->free_at));
}

int cuEventCreate(uint64_t **event, unsigned flags) { *event = calloc(1, sizeof **event); return current ? OK : NO_CONTEXT; }
int cuEventDestroy_v2(uint64_t *event) { free(event); return OK; }
int cuEventRecord(uint64_t *event, struct stream *stream) {
    if (!current) return NO_CONTEXT;
    /* The real driver would add a node to the app's graph. */
    if (stream && stream->capture) abort();
    uint64_t now = double_now();
    *event = current->free_at > now ? current->free_at : now;
    return OK;
}
int cuEventQuery(uint64_t *event) { return *event <= double_now() ? OK : NOT_READY; }
int cuEventSynchronize(uint64_t *event) { return sleep_until(*event); }
int cuEventElapsedTime(float *ms, uint64_t *start, uint64_t *end) { *ms = (*end - *start) / 1e6; return cuEventQuery(end); }
