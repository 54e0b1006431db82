/* A stand-in for NVIDIA's libnvidia-ml.so.1. Each answer is a file: $FAKE_NVML/<device>/<name>.
 * Devices are numbered from 0, and MIG slices from 100. A handle is that number plus 1. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { OK = 0, NOT_SUPPORTED = 3, NOT_FOUND = 6, DRIVER_NOT_LOADED = 9, TIMEOUT = 10 };
typedef unsigned long long u64;

static const char *path(long handle, const char *name) {
    static __thread char buffer[4096];
    snprintf(buffer, sizeof buffer, "%s/%ld/%s", getenv("FAKE_NVML"), handle - 1, name);
    return buffer;
}

static int text(long handle, const char *name, char *out, unsigned size) {
    FILE *file = fopen(path(handle, name), "r");
    if (!file) return NOT_SUPPORTED;
    out[fread(out, 1, size - 1, file)] = 0;
    return fclose(file);
}

static int number(long handle, const char *name, u64 *out) {
    char digits[32] = "0";
    int status = text(handle, name, digits, sizeof digits);
    *out = strtoull(digits, 0, 10);
    return status;
}

/* The status with which every call about a device fails, or OK. */
static int error(long handle) {
    u64 status;
    number(handle, "error", &status);
    return status;
}

static int query(long handle, const char *name, u64 *out) {
    return error(handle) ?: number(handle, name, out);
}

static int narrow(long handle, const char *name, unsigned *out) {
    u64 value = 0;
    int status = query(handle, name, &value);
    *out = value;
    return status;
}

int nvmlInitWithFlags(unsigned flags) { return getenv("FAKE_NVML") ? OK : DRIVER_NOT_LOADED; }
int nvmlShutdown(void) { return OK; }

int nvmlDeviceGetCount_v2(unsigned *count) {
    char uuid[96];
    for (*count = 0; !text(*count + 1, "uuid", uuid, sizeof uuid);) ++*count;
    return OK;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *handle) {
    return error(*handle = index + 1);
}

int nvmlDeviceGetHandleByUUID(const char *wanted, long *handle) {
    char uuid[96];
    for (*handle = 101; !text(*handle, "uuid", uuid, sizeof uuid); ++*handle)
        if (!strcmp(uuid, wanted)) return OK;
    return NOT_FOUND;
}

int nvmlDeviceGetDeviceHandleFromMigDeviceHandle(long slice, long *handle) {
    *handle = 1;
    return OK;
}

int nvmlDeviceGetName(long handle, char *out, unsigned size) {
    return error(handle) ?: text(handle, "product", out, size);
}

int nvmlDeviceGetUUID(long handle, char *out, unsigned size) {
    return error(handle) ?: text(handle, "uuid", out, size);
}

int nvmlDeviceGetMigMode(long handle, unsigned *current, unsigned *pending) {
    return narrow(handle, "mig", current);
}

int nvmlDeviceGetMemoryInfo(long handle, u64 total_free_used[3]) {
    total_free_used[0] = 80ull << 30;
    return query(handle, "memory", &total_free_used[2]);
}

int nvmlDeviceGetTotalEccErrors(long handle, unsigned type, unsigned counter, u64 *count) {
    return query(handle, type == 1 && counter == 0 ? "ecc" : "old_or_corrected_ecc", count);
}

int nvmlDeviceGetRemappedRows(long handle, unsigned *a, unsigned *b, unsigned *c, unsigned *failed) {
    return narrow(handle, "remap_failed", failed);
}

int nvmlDeviceGetUtilizationRates(long handle, unsigned gpu_and_memory[2]) {
    return narrow(handle, "utilization", gpu_and_memory);
}

/* An event set holds the one device that has been registered with it for critical Xids. */
int nvmlEventSetCreate(long **set) { return !(*set = calloc(1, sizeof(long))); }

int nvmlDeviceRegisterEvents(long handle, u64 types, long *set) {
    if (types & 8) *set = handle;
    return error(handle);
}

int nvmlEventSetWait_v2(long *set, u64 device_type_data[3], unsigned milliseconds) {
    if (!*set || number(*set, "xid", &device_type_data[2])) return TIMEOUT;
    return remove(path(*set, "xid"));
}
