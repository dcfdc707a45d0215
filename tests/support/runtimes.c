/* Stands in for CUDA, HIP, Level Zero and AscendCL, whose memory here is the host's.
 *
 * STAND_IN_DEVICES has "FILE ADDRESS UUID MINOR" for each device. As with a real runtime, a process
 * sees those whose files the kernel lets it use. STAND_IN_FAULT plants a fault.
 */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static struct device { char file[256], address[16], uuid[33]; int minor; } all[32], *seen[32];
static int count, is_selected;
static void *memory;

static int has(const char *fault) {
    const char *planted = getenv("STAND_IN_FAULT");
    return planted && strcmp(planted, fault) == 0;
}

static int start(const char *selector) {
    const char *rest = getenv("STAND_IN_DEVICES"), *selected = getenv(selector);
    int total = 0, used;
    struct device *d = all;
    for (; sscanf(rest, "%s %s %s %d%n", d->file, d->address, d->uuid, &d->minor, &used) == 4; d++)
        rest += used, total++;
    count = 0;
    if (getuid() == 0 || (selected && strcmp(selected, "0") != 0))
        return 0;
    for (int i = 0; i < total; i++) {
        if (access(all[i].file, R_OK | W_OK) != 0 && !(has("leak") && i == 0))
            continue;
        if (!has("other"))
            seen[count++] = &all[i];
        if (has("other") || has("two"))
            seen[count++] = &all[(i + 1) % total];
    }
    while (count && has("hang"))
        pause();
    if (has(count ? "crash" : "helpless"))
        abort();
    return count = has("none") ? 0 : count;
}

static int address(char *text, int size, int device) {
    snprintf(text, size, "%s", seen[device]->address);
    return 0;
}

static int select_first(int device) { is_selected = device == 0; return 0; }

static int allocate(void **place, size_t size) {
    *place = memory = malloc(size);
    return is_selected && !has("full") ? 0 : 2;
}

static int copy(void *to, const void *from, size_t size, int is_to_device) {
    if ((is_to_device ? to : from) != memory)
        return 1;
    if (!has("idle"))
        memcpy(to, from, size);
    if (has("corrupt") && is_to_device)
        ((char *)to)[size - 1] ^= 1;
    return 0;
}

int cuInit(unsigned flags) { return start("CUDA_VISIBLE_DEVICES") ? 0 : 100; }
int cuDeviceGetCount(int *n) { *n = count; return 0; }
int cuDeviceGet(int *device, int index) { *device = index; return 0; }
int cuDeviceGetPCIBusId(char *text, int size, int device) { return address(text, size, device); }
int cuDeviceGetUuid_v2(unsigned char *uuid, int device) {
    for (int i = 0; i < 16; i++)
        sscanf(seen[device]->uuid + 2 * i, "%2hhx", uuid + i);
    return has("old");
}
int cuDevicePrimaryCtxRetain(void **context, int device) { *context = seen[device]; return 0; }
int cuCtxSetCurrent(void *context) { return select_first(context != seen[0]); }
int cuMemAlloc_v2(void **place, size_t size) { return allocate(place, size); }
int cuMemcpyHtoD_v2(void *to, const void *from, size_t size) { return copy(to, from, size, 1); }
int cuMemcpyDtoH_v2(void *to, const void *from, size_t size) { return copy(to, from, size, 0); }

int hipGetDeviceCount(int *n) { return (*n = start("ROCR_VISIBLE_DEVICES")) ? 0 : 100; }
int hipDeviceGetPCIBusId(char *text, int size, int device) { return address(text, size, device); }
int hipSetDevice(int device) { return select_first(device); }
int hipMalloc(void **place, size_t size) { return allocate(place, size); }
int hipMemcpy(void *to, const void *from, size_t size, int way) {
    return copy(to, from, size, way == 1);
}

int aclInit(const char *config) { return 0; }
int aclrtGetDeviceCount(uint32_t *n) {
    return (*n = start("ASCEND_RT_VISIBLE_DEVICES")) ? 0 : 207004;
}
int aclrtDeviceGetPCIBusId(int device, char *text, int size) {
    return has("old") || address(text, size, device);
}
int aclrtGetPhyDevIdByLogicDevId(int device, int *id) { *id = seen[device]->minor; return 0; }
int aclrtSetDevice(int device) { return select_first(device); }
int aclrtMalloc(void **place, size_t size, int policy) { return allocate(place, size); }
int aclrtMemcpy(void *to, size_t room, const void *from, size_t size, int way) {
    return room < size || copy(to, from, size, way == 1);
}

/* Each card has two tiles, and each tile is a device. */
int zeInit(uint32_t flags) { return start("ZE_AFFINITY_MASK") ? 0 : 0x78000001; }
int zeDriverGet(uint32_t *n, void **drivers) { *n = 1; return 0; }
int zeDeviceGet(void *driver, uint32_t *n, struct device **devices) {
    *n = 2 * count;
    for (int i = 0; devices && i < 2 * count; i++)
        devices[i] = seen[i / 2];
    return 0;
}
int zeDevicePciGetPropertiesExt(struct device *device, uint32_t *p) {
    sscanf(device->address, "%x:%x:%x.%x", p + 4, p + 5, p + 6, p + 7);
    return has("old");
}
int zeContextCreate(void *driver, void *how, void **context) { return 0; }
int zeMemAllocDevice(void *context, void *how, size_t size, size_t align, void *device, void **to) {
    return select_first(device != seen[0]) || allocate(to, size);
}
int zeCommandListCreateImmediate(void *context, void *device, uint32_t *how, void **list) {
    return how[7] != 1;
}
int zeCommandListAppendMemoryCopy(void *list, void *to, const void *from, size_t size) {
    return copy(to, from, size, to == memory);
}
