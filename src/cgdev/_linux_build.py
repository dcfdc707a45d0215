"""Builds cgdev._linux: the system calls that Python lacks, numbered by the C headers."""

from cffi import FFI

builder = FFI()
builder.cdef("""
    long cgdev_bpf(int command, void *attributes, unsigned size);
    long long cgdev_char_device(const char *path);
    int cgdev_mount_cgroup2_privately(const char *place);
    int access(const char *path, int mode);
""")
builder.set_source(
    "cgdev._linux",
    r"""
    #include <fcntl.h>
    #include <sched.h>
    #include <sys/mount.h>
    #include <sys/stat.h>
    #include <sys/syscall.h>
    #include <sys/sysmacros.h>
    #include <unistd.h>

    static long cgdev_bpf(int command, void *attributes, unsigned size) {
        return syscall(SYS_bpf, command, attributes, size);
    }

    /* The number of the character device at path, or -1. Unlike stat, this asks no file server,
       so a user's descriptor on a hung FUSE or NFS mount cannot stall root. */
    static long long cgdev_char_device(const char *path) {
        struct statx found;
        if (statx(AT_FDCWD, path, AT_STATX_DONT_SYNC, STATX_TYPE, &found) != 0
            || !S_ISCHR(found.stx_mode))
            return -1;
        return makedev(found.stx_rdev_major, found.stx_rdev_minor);
    }

    static int cgdev_mount_cgroup2_privately(const char *place) {
        return unshare(CLONE_NEWNS) != 0
            || mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) != 0
            || mount("cgroup2", place, "cgroup2", MS_NOSUID | MS_NODEV | MS_NOEXEC, NULL) != 0;
    }
    """,
    define_macros=[("_GNU_SOURCE", "1")],
)
