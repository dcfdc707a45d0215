"""Builds cgdev._hwloc against the system's hwloc.

Fields are reached through C accessors, so that the compiler, and not this file, knows the
layouts and enum values that differ between hwloc releases.
"""

from cffi import FFI

builder = FFI()
builder.cdef("""
    typedef struct hwloc_topology *hwloc_topology_t;
    typedef struct hwloc_obj *hwloc_obj_t;
    struct cgdev_pci { unsigned domain, bus, slot, function, class_id, vendor, device,
                       subvendor, subdevice; };

    int hwloc_topology_init(hwloc_topology_t *);
    int hwloc_topology_set_xmlbuffer(hwloc_topology_t, const char *, int);
    int hwloc_topology_load(hwloc_topology_t);
    void hwloc_topology_destroy(hwloc_topology_t);
    hwloc_obj_t hwloc_get_next_pcidev(hwloc_topology_t, hwloc_obj_t);
    const char *hwloc_obj_get_info_by_name(hwloc_obj_t, const char *);

    const char *cgdev_hwloc_version(void);
    int cgdev_keep_everything(hwloc_topology_t);
    void cgdev_describe(hwloc_obj_t, struct cgdev_pci *);
    hwloc_obj_t cgdev_bridge_above(hwloc_obj_t);
    int cgdev_next_numa_node(hwloc_topology_t, hwloc_obj_t, int);
    hwloc_obj_t cgdev_next_verbs_device(hwloc_obj_t, hwloc_obj_t);
    const char *cgdev_name(hwloc_obj_t);
    int cgdev_socket(hwloc_topology_t, hwloc_obj_t);
    int cgdev_linked(hwloc_topology_t, hwloc_obj_t, hwloc_obj_t *, int);
""")
builder.set_source(
    "cgdev._hwloc",
    r"""
    #if defined(__has_include)
    #if !__has_include(<hwloc.h>)
    #error "hwloc's headers are missing: install libhwloc-dev (Debian) or hwloc-devel (RHEL)"
    #endif
    #endif
    #include <hwloc.h>
    #if HWLOC_API_VERSION < 0x00020100
    #error "cgdev needs hwloc 2.1 or later"
    #endif

    struct cgdev_pci { unsigned domain, bus, slot, function, class_id, vendor, device,
                       subvendor, subdevice; };

    static const char *cgdev_hwloc_version(void) { return HWLOC_VERSION; }

    /* The default I/O filter drops Neuron's and XDNA's classes, and a cpuset would hide the
       NUMA nodes outside it. */
    static int cgdev_keep_everything(hwloc_topology_t topology) {
        return hwloc_topology_set_io_types_filter(topology, HWLOC_TYPE_FILTER_KEEP_ALL)
            || hwloc_topology_set_flags(topology, HWLOC_TOPOLOGY_FLAG_INCLUDE_DISALLOWED);
    }

    /* A host bridge has no address: it gets the bus that it leads to, and class 0. */
    static void cgdev_describe(hwloc_obj_t object, struct cgdev_pci *out) {
        const struct hwloc_pcidev_attr_s *pci = &object->attr->pcidev;
        if (object->type == HWLOC_OBJ_BRIDGE) {
            if (object->attr->bridge.upstream_type != HWLOC_OBJ_BRIDGE_PCI) {
                *out = (struct cgdev_pci){object->attr->bridge.downstream.pci.domain,
                                          object->attr->bridge.downstream.pci.secondary_bus};
                return;
            }
            pci = &object->attr->bridge.upstream.pci;
        }
        *out = (struct cgdev_pci){pci->domain, pci->bus, pci->dev, pci->func, pci->class_id,
                                  pci->vendor_id, pci->device_id, pci->subvendor_id,
                                  pci->subdevice_id};
    }

    static hwloc_obj_t cgdev_bridge_above(hwloc_obj_t object) {
        return object->parent && object->parent->type == HWLOC_OBJ_BRIDGE ? object->parent : NULL;
    }

    static int cgdev_next_numa_node(hwloc_topology_t topology, hwloc_obj_t object, int previous) {
        return hwloc_bitmap_next(hwloc_get_non_io_ancestor_obj(topology, object)->nodeset,
                                 previous);
    }

    /* -1 for a function that is as near to several. */
    static int cgdev_socket(hwloc_topology_t topology, hwloc_obj_t function) {
        hwloc_const_cpuset_t cpus = hwloc_get_non_io_ancestor_obj(topology, function)->cpuset;
        hwloc_obj_t first =
            hwloc_get_next_obj_covering_cpuset_by_type(topology, cpus, HWLOC_OBJ_PACKAGE, NULL);
        return first && hwloc_bitmap_isincluded(cpus, first->cpuset) ? (int)first->logical_index
                                                                     : -1;
    }

    static hwloc_obj_t function_of(hwloc_obj_t object) {
        if (object && object->type == HWLOC_OBJ_OS_DEVICE)
            object = object->parent;
        return object && object->type == HWLOC_OBJ_PCI_DEVICE ? object : NULL;
    }

    /* Only an export that was made with the vendor's library has this matrix. */
    static int cgdev_linked(hwloc_topology_t topology, hwloc_obj_t function, hwloc_obj_t *peers,
                            int most) {
        struct hwloc_distances_s *matrix;
        unsigned matrices = 1;
        int count = 0;
        if (hwloc_distances_get_by_name(topology, "NVLinkBandwidth", &matrices, &matrix, 0)
            || !matrices)
            return 0;
        for (unsigned row = 0; row < matrix->nbobjs; row++) {
            if (function_of(matrix->objs[row]) != function)
                continue;
            for (unsigned column = 0; column < matrix->nbobjs && count < most; column++) {
                hwloc_obj_t peer = function_of(matrix->objs[column]);
                if (peer && peer != function && matrix->values[row * matrix->nbobjs + column])
                    peers[count++] = peer;
            }
        }
        hwloc_distances_release(topology, matrix);
        return count;
    }

    static hwloc_obj_t cgdev_next_verbs_device(hwloc_obj_t function, hwloc_obj_t previous) {
        hwloc_obj_t child = previous ? previous->next_sibling : function->io_first_child;
        for (; child; child = child->next_sibling)
    #if HWLOC_API_VERSION >= 0x00030000
            if (child->type == HWLOC_OBJ_OS_DEVICE
                && child->attr->osdev.types & HWLOC_OBJ_OSDEV_OPENFABRICS)
    #else
            if (child->type == HWLOC_OBJ_OS_DEVICE
                && child->attr->osdev.type == HWLOC_OBJ_OSDEV_OPENFABRICS)
    #endif
                break;
        return child;
    }

    static const char *cgdev_name(hwloc_obj_t object) { return object->name ? object->name : ""; }
    """,
    libraries=["hwloc"],
)
