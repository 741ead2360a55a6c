//! The proxy's binary, which is part of this one.

/// A multiple of every page size.
const ALIGNMENT: usize = 64 << 10;

pub(crate) static PROXY: &[u8] = include_bytes!(env!("PURSER_PROXY"));

/// Removes the proxy's binary, which takes megabytes, from this process's resident memory. Call it
/// once the runtime has its copy.
#[expect(unsafe_code)]
pub(super) fn unmap() {
    let aligned = PROXY.get(PROXY.as_ptr().align_offset(ALIGNMENT)..).unwrap_or_default();
    let length = aligned.len() - aligned.len() % ALIGNMENT;
    // SAFETY: these pages are a read-only mapping of the executable, so a later read finds the same
    // bytes.
    unsafe { libc::madvise(aligned.as_ptr().cast_mut().cast(), length, libc::MADV_DONTNEED) };
}
