/* A stand-in for libdcmi, written from the documented prototypes.
 *
 * STAND_IN_CHIPS lists the chips as "card:physical:bus", in the order of their logic ids. Bus 0
 * means a chip that is not on PCI. STAND_IN_FAULT is "hang", "crash", "init" or "chip1".
 * With -DASCEND_950 it answers only the dcmiv2 calls; with -DOLD_NAMES it has the old listing.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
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

#ifdef ASCEND_950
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
#endif
