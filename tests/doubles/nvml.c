/* A double of NVML. It reads its state at each call from the file that DOUBLE_NVML names:
 * lines of "<key> <number>", where a key starts with its device's index. A figure with no line
 * is not supported, and while there is an "error" line every call returns that number. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { OK = 0, NOT_SUPPORTED = 3, INSUFFICIENT_SIZE = 7 };

static int find(const char *wanted, uint64_t *value) {
    FILE *file = fopen(getenv("DOUBLE_NVML"), "r");
    char key[64];
    int found = 0;
    while (file && !found && fscanf(file, "%63s %lu", key, value) == 2) found = !strcmp(key, wanted);
    if (file) fclose(file);
    return found;
}

static int health(void) {
    uint64_t error;
    return find("error", &error) ? error : OK;
}

static int wide(intptr_t device, const char *name, uint64_t *value) {
    char key[64];
    snprintf(key, sizeof key, "%ld.%s", device - 1, name);
    int error = health();
    return error ? error : find(key, value) ? OK : NOT_SUPPORTED;
}

static int narrow(intptr_t device, const char *name, unsigned *value) {
    uint64_t found = 0;
    int status = wide(device, name, &found);
    *value = found;
    return status;
}

int nvmlInit_v2(void) { return health(); }
int nvmlShutdown(void) { return OK; }
int nvmlDeviceGetCount_v2(unsigned *count) {
    uint64_t found = 0;
    *count = find("devices", &found) ? found : 1;
    return health();
}
int nvmlDeviceGetHandleByIndex_v2(unsigned index, intptr_t *device) { *device = index + 1; return health(); }
int nvmlDeviceGetName(intptr_t device, char *name, unsigned size) { snprintf(name, size, "Double %ld", device - 1); return OK; }
int nvmlDeviceGetUUID(intptr_t device, char *uuid, unsigned size) {
    snprintf(uuid, size, "GPU-a_a_a_a_-a_a_-a_a_-a_a_-a_a_a_a_a_a_");
    for (; *uuid; uuid++) if (*uuid == '_') *uuid = '0' + device - 1;
    return OK;
}
int nvmlDeviceGetUtilizationRates(intptr_t device, unsigned *rates) { return narrow(device, "utilization", rates); }
int nvmlDeviceGetPowerUsage(intptr_t device, unsigned *milliwatts) { return narrow(device, "power", milliwatts); }
int nvmlDeviceGetTemperature(intptr_t device, int sensor, unsigned *celsius) { return narrow(device, "temperature", celsius); }
int nvmlDeviceGetClockInfo(intptr_t device, int clock, unsigned *mhz) { return narrow(device, "clock", mhz); }
int nvmlDeviceGetCurrentClocksThrottleReasons(intptr_t device, uint64_t *bits) { return wide(device, "throttle", bits); }
int nvmlDeviceGetMemoryInfo_v2(intptr_t device, uint64_t *memory) {
    memory[1] = 24ull << 30;
    return wide(device, "memory", &memory[4]);
}

/* The counter runs at the power that "energy" gives. */
int nvmlDeviceGetTotalEnergyConsumption(intptr_t device, uint64_t *millijoules) {
    static uint64_t counter, read_at;
    uint64_t milliwatts = 0;
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    uint64_t now = time.tv_sec * 1000 + time.tv_nsec / 1000000;
    int status = wide(device, "energy", &milliwatts);
    *millijoules = counter += read_at ? milliwatts * (now - read_at) / 1000 : 0;
    read_at = now;
    return status;
}

/* Processes are "busy0", "busy1" and so on, each at 40%, and "present0" and so on. */
static unsigned list(intptr_t device, const char *kind, unsigned *rows, int words_per_row) {
    unsigned count = 0, pid;
    for (char name[32]; sprintf(name, "%s%u", kind, count), narrow(device, name, &pid) == OK; count++)
        if (rows) rows[count * words_per_row] = pid;
    return count;
}
int nvmlDeviceGetProcessUtilization(intptr_t device, unsigned *rows, unsigned *count, uint64_t since) {
    *count = list(device, "busy", rows, 8);
    for (unsigned row = 0; rows && row < *count; row++) rows[row * 8 + 4] = 40;
    return rows || !*count ? OK : INSUFFICIENT_SIZE;
}
int nvmlDeviceGetComputeRunningProcesses_v3(intptr_t device, unsigned *count, unsigned *rows) {
    *count = list(device, "present", rows, 6);
    return rows || !*count ? OK : INSUFFICIENT_SIZE;
}
