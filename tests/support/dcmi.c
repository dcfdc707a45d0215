/* A stand-in for libdcmi, written from the documented prototypes.
 *
 * STAND_IN_CHIPS lists the chips as "card:physical:bus", in the order of their logic ids. Bus 0
 * means a chip that is not on PCI. STAND_IN_FAULT is "hang", "crash", "init" or "chip1".
 * With -DASCEND_950 it answers only the dcmiv2 calls; with -DOLD_NAMES it has the old listing.
 *
 * The directory STAND_IN_SCRIPT scripts the rest, in files called NAME.PHYSICAL or just NAME. Each
 * holds numbers, of which a first one below zero is the call's return code, and -1 a hang:
 *   health     the health, then the error codes         processes   the pids
 *   board      the board id                             brother     the brother card
 *   boot       a status for each call; the last stays   reset       its return code
 * A reset removes its chip's health file if there is a file "cures". Resets and finished boots
 * are appended to "log", with the monotonic time.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define NOT_SUPPORTED (-8255)
#define BAD_DEVICE (-8007)

struct dcmi_pcie_info_all {
    unsigned venderid, subvenderid, deviceid, subdeviceid;
    int domain;
    unsigned bdf_busid, bdf_deviceid, bdf_funcid;
    unsigned char reserved[32];
};
_Static_assert(sizeof(struct dcmi_pcie_info_all) == 64, "the documented size");

static struct { int card, physical, bus; } chips[64];
static int total;

static int fault(const char *name) {
    const char *chosen = getenv("STAND_IN_FAULT");
    return chosen && !strcmp(chosen, name);
}

static int start(void) {
    const char *text = getenv("STAND_IN_CHIPS");
    int used;
    if (fault("hang")) pause();
    if (fault("crash")) abort();
    if (fault("init")) return -8005;
    total = 0;
    while (sscanf(text, "%d:%d:%x%n", &chips[total].card, &chips[total].physical,
                  (unsigned *)&chips[total].bus, &used) == 3) {
        text += used;
        total++;
    }
    return 0;
}

static int physical_id(unsigned logic, unsigned *physical) {
    if (logic >= (unsigned)total || (logic == 1 && fault("chip1"))) return BAD_DEVICE;
    *physical = chips[logic].physical;
    return 0;
}

static int address(int logic, struct dcmi_pcie_info_all *info) {
    if (logic < 0) return BAD_DEVICE;
    if (!chips[logic].bus) return NOT_SUPPORTED;
    memset(info, 0xff, sizeof *info);
    info->domain = info->bdf_deviceid = info->bdf_funcid = 0;
    info->bdf_busid = chips[logic].bus;
    return 0;
}

struct dcmi_board_info { unsigned board_id, pcb_id, bom_id, slot_id; };
struct dcmi_proc_mem_info { int proc_id; unsigned long proc_mem_usage; };

static char path[4096];
static long long values[256];

static FILE *open_script(const char *name, int logic, const char *mode) {
    const char *directory = getenv("STAND_IN_SCRIPT");
    snprintf(path, sizeof path, "%s/%s.%d", directory, name, chips[logic].physical);
    if (access(path, F_OK)) snprintf(path, sizeof path, "%s/%s", directory, name);
    return fopen(path, mode);
}

/* Fills `values`, and returns how many there are. */
static int script(const char *name, int logic) {
    FILE *file = open_script(name, logic, "r");
    int count = values[0] = 0;
    while (file && fscanf(file, "%lli", &values[count]) == 1) count++;
    if (file) fclose(file);
    if (values[0] == -1) pause();
    return count;
}

static void note(const char *event, int logic, int card, int device) {
    struct timespec now;
    FILE *file = open_script("log", logic, "a");
    clock_gettime(CLOCK_MONOTONIC, &now);
    fprintf(file, "%s %d %d %d %.9f\n", event, chips[logic].physical, card, device,
            now.tv_sec + now.tv_nsec / 1e9);
    fclose(file);
}

static int first(const char *name, int logic, int *value) {
    if (logic < 0) return BAD_DEVICE;
    script(name, logic);
    if (values[0] < 0) return values[0];
    *value = values[0];
    return 0;
}

static int error_codes(int logic, int *count, unsigned *codes, unsigned length) {
    int found = script("health", logic);
    for (*count = 0; *count + 1 < found && *count < length; ++*count)
        codes[*count] = values[*count + 1];
    return 0;
}

static int processes(int logic, struct dcmi_proc_mem_info *list, int *count) {
    *count = script("processes", logic);
    /* The real call takes no length either. */
    memset(list, 0, 64 * sizeof *list);
    for (int i = 0; i < *count; i++) list[i].proc_id = values[i];
    return values[0] < 0 ? values[0] : 0;
}

static int boot_status(int logic, int *status) {
    int count = script("boot", logic);
    if (count > 1) {
        FILE *rest = open_script("boot", logic, "w");
        for (int i = 1; i < count; i++) fprintf(rest, "%lld\n", values[i]);
        fclose(rest);
    }
    *status = count ? values[0] : 16;
    if (*status == 16) note("booted", logic, 0, 0);
    return values[0] < 0 ? values[0] : 0;
}

static int reset(int logic, int card, int device, int channel) {
    int result;
    FILE *cures, *health;
    if (logic < 0 || channel != 1) return BAD_DEVICE;
    note("reset", logic, card, device);
    if ((result = first("reset", logic, &result))) return result;
    if ((cures = open_script("cures", logic, "r"))) fclose(cures);
    for (int i = 0; cures && i < total; i++)
        if ((i == logic || chips[i].card == card) && (health = open_script("health", i, "r"))) {
            fclose(health);
            unlink(path);
        }
    return 0;
}

#ifdef ASCEND_950
int dcmiv2_get_device_health(int id, int *health) { return first("health", id, health); }
int dcmiv2_get_device_boot_status(int id, int *status) { return boot_status(id, status); }
int dcmiv2_reset_device(int id, int channel) { return reset(id, id, -1, channel); }

int dcmiv2_get_device_error_code_list(int id, int *count, unsigned *codes, unsigned length) {
    return error_codes(id, count, codes, length);
}

int dcmiv2_get_device_proc_mem_info(int id, struct dcmi_proc_mem_info *list, int *count) {
    return processes(id, list, count);
}

int dcmi_init(void) { return NOT_SUPPORTED; }
int dcmiv2_init(void) { return start(); }

int dcmiv2_get_device_list(int *list, int *count, int length) {
    for (*count = 0; *count < total && *count < length; ++*count) list[*count] = *count;
    return 0;
}

int dcmiv2_get_chip_phy_id_by_dev_id(unsigned device, unsigned *physical) {
    return physical_id(device, physical);
}

int dcmiv2_get_device_pcie_info(int device, struct dcmi_pcie_info_all *info) {
    return address(device, info);
}
#else
#ifdef OLD_NAMES
#define dcmi_get_card_list dcmi_get_card_num_list
#endif

static int logic_id(int card, int device) {
    for (int i = 0; i < total; i++)
        if (chips[i].card == card && device-- == 0) return i;
    return -1;
}

int dcmi_init(void) { return start(); }

int dcmi_get_card_list(int *count, int *cards, int length) {
    *count = 0;
    for (int i = 0; i < total && *count < length; i++)
        if (logic_id(chips[i].card, 0) == i) cards[(*count)++] = chips[i].card;
    return 0;
}

int dcmi_get_device_num_in_card(int card, int *count) {
    for (*count = 0; logic_id(card, *count) >= 0; ++*count) continue;
    return *count ? 0 : BAD_DEVICE;
}

int dcmi_get_device_logic_id(int *logic, int card, int device) {
    *logic = logic_id(card, device);
    return *logic < 0 ? BAD_DEVICE : 0;
}

int dcmi_get_device_phyid_from_logicid(unsigned logic, unsigned *physical) {
    return physical_id(logic, physical);
}

int dcmi_get_device_pcie_info_v2(int card, int device, struct dcmi_pcie_info_all *info) {
    return address(logic_id(card, device), info);
}

int dcmi_get_device_health(int card, int device, int *health) {
    return first("health", logic_id(card, device), health);
}

int dcmi_get_device_errorcode_v2(int card, int device, int *count, unsigned *codes, unsigned n) {
    return error_codes(logic_id(card, device), count, codes, n);
}

int dcmi_get_device_board_info(int card, int device, struct dcmi_board_info *info) {
    return first("board", logic_id(card, device), (int *)&info->board_id);
}

int dcmi_get_netdev_brother_device(int card, int device, int *brother) {
    return first("brother", logic_id(card, device), brother);
}

int dcmi_get_device_resource_info(int card, int device, struct dcmi_proc_mem_info *list, int *n) {
    return processes(logic_id(card, device), list, n);
}

int dcmi_get_device_boot_status(int card, int device, int *status) {
    return boot_status(logic_id(card, device), status);
}

int dcmi_set_device_reset(int card, int device, int channel) {
    /* Of a Duo, whose chips share an address, only the first can be reset. */
    int logic = logic_id(card, device);
    if (device > 0 && chips[logic].bus == chips[logic - 1].bus) return NOT_SUPPORTED;
    return reset(logic, card, device, channel);
}
#endif
