//! Makes the C library give large buffers back to the system.
//!
//! By default, once a large buffer has been freed, glibc allocates later ones of that size from its
//! heap. One small allocation above them then stops the heap from shrinking, and the daemon keeps
//! tens of MiB for as long as it runs.
//!
//! [`purser_wire::Allocator`] cannot do this, since SQLite's buffers do not pass through it: three
//! messages of 20 MiB would leave 45 MiB behind.

/// A buffer of at least this size gets its own `mmap`, which is unmapped when it is freed.
const OWN_MAPPING: libc::c_int = 1 << 20;

/// How much free heap is kept, so that a stream of smaller buffers does not keep causing page
/// faults.
const KEPT_FREE: libc::c_int = 4 << 20;

#[expect(unsafe_code)]
pub(crate) fn return_large_buffers() {
    for (setting, bytes) in
        [(libc::M_MMAP_THRESHOLD, OWN_MAPPING), (libc::M_TRIM_THRESHOLD, KEPT_FREE)]
    {
        // SAFETY: `mallopt` takes no pointer, and `main` calls this before there is a second
        // thread.
        unsafe { libc::mallopt(setting, bytes) };
    }
}
