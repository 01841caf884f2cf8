/* A double of CUPTI. As the real one does, it calls only the callbacks that were enabled, fills
 * a buffer for each thread, and holds a buffer back while a record in it is unfinished. A thread whose
 * callback goes off in mid-launch keeps that launch's correlation id for good. */
#define _GNU_SOURCE
#include "device.h"
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

enum { OK = 0, NO_MORE_RECORDS = 12, NOT_INITIALIZED = 15, HAS_SUBSCRIBER = 39, MEMCPY = 1, DRIVER = 4, KERNEL = 10, LAUNCH = 307, IDS = 1024 };

struct buffer { struct buffer *next; pthread_t thread; uint8_t *bytes; size_t size, used; uint64_t complete_at; };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct buffer *buffers;
static void (*subscriber)(void *, uint32_t, uint32_t, const void *);
static void (*request)(uint8_t **, size_t *, size_t *);
static void (*complete)(void *, uint32_t, uint8_t *, size_t, size_t);
static char callback_on[IDS], kind_on[IDS];
static __thread int is_leaving_a_call, open_launches;
static __thread uint32_t outermost_correlation;

/* Records grew from CUDA 12 to 13, so a reader must not step over them by itself. */
static size_t size_of(uint32_t kind) { return kind == KERNEL ? (VERSION < 130000 ? 208 : 216) : kind == MEMCPY ? 96 : 40; }

#define PUT(record, offset, type, value) (*(type *)((record) + (offset)) = (value))

static void add(const uint8_t *record, uint64_t complete_at) {
    size_t size = size_of(*(const uint32_t *)record), unlimited;
    pthread_mutex_lock(&lock);
    struct buffer *buffer = buffers;
    while (buffer && !pthread_equal(buffer->thread, pthread_self())) buffer = buffer->next;
    if (!buffer || buffer->used + size > buffer->size) {
        buffer = calloc(1, sizeof *buffer);
        request(&buffer->bytes, &buffer->size, &unlimited);
        buffer->thread = pthread_self();
        buffer->next = buffers;
        buffers = buffer;
    }
    memcpy(buffer->bytes + buffer->used, record, size);
    buffer->used += size;
    if (complete_at > buffer->complete_at) buffer->complete_at = complete_at;
    pthread_mutex_unlock(&lock);
}

static void on_call(uint32_t id, const void *arguments, const int *status, void *context, uint32_t correlation) {
    _Alignas(8) uint8_t data[72] = {0}, record[40] = {0};
    void (*callback)(void *, uint32_t, uint32_t, const void *) = callback_on[id] ? subscriber : NULL;
    if (!status && !open_launches) outermost_correlation = correlation;
    if (correlation) correlation = outermost_correlation;
    if (callback && id == LAUNCH && (!status || open_launches)) open_launches += status ? -1 : 1;
    PUT(data, 0, uint32_t, status != NULL);
    PUT(data, 16, const void *, arguments);
    PUT(data, 24, const int *, status);
    PUT(data, 40, void *, context);
    PUT(data, 64, uint32_t, correlation);
    is_leaving_a_call = status != NULL;
    if (callback) {
        double_callbacks++;
        callback(NULL, 1, id, data);
    }
    is_leaving_a_call = 0;
    if (!kind_on[DRIVER] || !correlation || status) return;
    PUT(record, 0, uint32_t, DRIVER);
    PUT(record, 8, uint64_t, double_now());
    PUT(record, 28, uint32_t, (uint32_t)pthread_self());
    PUT(record, 32, uint32_t, correlation);
    add(record, 0);
}

static void on_operation(const struct operation *operation) {
    _Alignas(8) uint8_t record[216] = {0};
    uint32_t kind = operation->name ? KERNEL : MEMCPY;
    if (!kind_on[kind]) return;
    PUT(record, 0, uint32_t, kind);
    PUT(record, 16, uint64_t, double_lacks_times ? 0 : operation->start);
    PUT(record, 24, uint64_t, double_lacks_times ? 0 : operation->end);
    PUT(record, kind == KERNEL ? 40 : 32, uint32_t, operation->device);
    PUT(record, kind == KERNEL ? 92 : 44, uint32_t, outermost_correlation);
    if (kind == KERNEL) PUT(record, 104, const char *, operation->name);
    else PUT(record, 8, uint64_t, operation->bytes);
    add(record, operation->end);
}

__attribute__((constructor)) static void attach(void) {
    double_on_call = on_call;
    double_on_operation = on_operation;
}

int cuptiActivityFlushAll(uint32_t forced) {
    struct buffer *ready = NULL;
    pthread_mutex_lock(&lock);
    for (struct buffer **link = &buffers, *buffer; (buffer = *link);) {
        if (!forced && buffer->complete_at > double_now()) { link = &buffer->next; continue; }
        *link = buffer->next;
        buffer->next = ready;
        ready = buffer;
    }
    pthread_mutex_unlock(&lock);
    for (struct buffer *next; ready; ready = next) {
        complete(NULL, 0, ready->bytes, ready->size, ready->used);
        next = ready->next;
        free(ready);
    }
    return OK;
}

int cuptiActivityGetNextRecord(uint8_t *buffer, size_t used, uint8_t **record) {
    *record = *record ? *record + size_of(*(uint32_t *)*record) : buffer;
    return *record < buffer + used ? OK : NO_MORE_RECORDS;
}

int cuptiSubscribe(void **handle, void *callback, void *data) {
    if (subscriber || getenv("DOUBLE_CUPTI_IS_TAKEN")) return HAS_SUBSCRIBER;
    *handle = subscriber = callback;
    return OK;
}
int cuptiUnsubscribe(void *handle) { subscriber = NULL; memset(callback_on, 0, IDS); return OK; }
/* The real one crashes under a graph, and is safe only on the way out of a CUDA call. */
int cuptiFinalize(void) {
    if (double_has_graphs || !is_leaving_a_call || VERSION < 24) abort();
    memset(kind_on, 0, IDS);
    request = NULL;
    return cuptiUnsubscribe(NULL);
}
int cuptiEnableCallback(uint32_t on, void *handle, uint32_t domain, uint32_t id) { callback_on[id] = on && domain == 1; return OK; }
int cuptiActivityRegisterCallbacks(void *requested, void *completed) { request = requested; complete = completed; return OK; }
int cuptiActivityEnable(uint32_t kind) { kind_on[kind] = 1; return OK; }
int cuptiActivityDisable(uint32_t kind) { kind_on[kind] = 0; return OK; }
int cuptiActivitySetAttribute(uint32_t attribute, size_t *size, void *value) { return OK; }
int cuptiActivityGetNumDroppedRecords(void *context, uint32_t stream, size_t *dropped) { *dropped = 0; return OK; }
int cuptiActivityRegisterTimestampCallback(void *clock) { return OK; }
int cuptiGetTimestamp(uint64_t *time) { *time = double_now(); return OK; }
int cuptiGetDeviceId(int *context, uint32_t *device) { *device = *context; return OK; }
int cuptiGetVersion(uint32_t *version) {
    if (VERSION >= 130000 && getenv("DOUBLE_DRIVER_IS_OLD")) return NOT_INITIALIZED;
    *version = VERSION;
    return OK;
}
