//! Makes the C library give large buffers back to the system.
//!
//! By default, glibc serves buffers from its heap once one of their size has been freed. A small
//! allocation above them then keeps tens of MiB for as long as the daemon runs.

/// From this size on, a buffer has a mapping of its own.
const OWN_MAPPING: libc::c_int = 1 << 20;

/// How much free heap is kept, so that a stream of smaller pieces does not fault it in anew.
const KEPT_FREE: libc::c_int = 4 << 20;

#[expect(unsafe_code)]
pub(crate) fn return_large_buffers() {
    for (setting, bytes) in
        [(libc::M_MMAP_THRESHOLD, OWN_MAPPING), (libc::M_TRIM_THRESHOLD, KEPT_FREE)]
    {
        // SAFETY: it takes no pointer, and `main` calls this before there is a second thread.
        unsafe { libc::mallopt(setting, bytes) };
    }
}
