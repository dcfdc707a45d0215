"""Builds cgdev._linux: the system calls that Python lacks, numbered by the C headers."""

from cffi import FFI

builder = FFI()
builder.cdef("""
    long cgdev_bpf(int command, void *attributes, unsigned size);
    long long cgdev_char_device(const char *path);
    int cgdev_mount_cgroup2_privately(const char *place);
    int access(const char *path, int mode);
    int memfd_create(const char *name, unsigned flags);
    #define MFD_CLOEXEC ...
    struct sigaction { ...; };
    int sigaction(int number, const struct sigaction *new, struct sigaction *old);
    int cgdev_take_signal(unsigned long long numbers, int seconds, int *code, int *sender);
    int cgdev_signal_at_parents_death(int number);
""")
builder.set_source(
    "cgdev._linux",
    r"""
    #include <fcntl.h>
    #include <sched.h>
    #include <signal.h>
    #include <sys/mman.h>
    #include <sys/mount.h>
    #include <sys/prctl.h>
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

    /* The next of these blocked signals, with signal 1 as bit 0; or else -1. Python's own
       sigtimedwait returns garbage when a stop or a freeze lasts beyond its time limit. */
    static int cgdev_take_signal(unsigned long long numbers, int seconds, int *code, int *sender) {
        struct timespec limit = {seconds, 0};
        siginfo_t sent = {0};
        sigset_t set;
        int number;
        sigemptyset(&set);
        for (number = 1; number <= 64; number++)
            if (numbers >> (number - 1) & 1)
                sigaddset(&set, number);
        number = sigtimedwait(&set, &sent, &limit);
        *code = sent.si_code;
        *sender = sent.si_pid;
        return number;
    }

    static int cgdev_signal_at_parents_death(int number) {
        return prctl(PR_SET_PDEATHSIG, (unsigned long)number);
    }

    static int cgdev_mount_cgroup2_privately(const char *place) {
        return unshare(CLONE_NEWNS) != 0
            || mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) != 0
            || mount("cgroup2", place, "cgroup2", MS_NOSUID | MS_NODEV | MS_NOEXEC, NULL) != 0;
    }
    """,
    define_macros=[("_GNU_SOURCE", "1")],
)
