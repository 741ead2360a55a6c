//! Gives each very large buffer a mapping of its own, in huge pages.
//!
//! Filling a new buffer takes a fault for each page, and with pages of 4 KiB the faults take several
//! times as long as the copy. A mapping also goes back to the system as soon as it is freed.

#![expect(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::ptr;

const HUGE_PAGE: usize = 2 << 20;

/// A buffer of at least this size gets a mapping. Rounding it up to huge pages adds at most 50%.
const LARGE: usize = 2 * HUGE_PAGE;

/// Every mapping is aligned at least this much.
const SMALLEST_PAGE: usize = 4 << 10;

/// The system's allocator, except for very large buffers.
pub struct Allocator;

impl Allocator {
    /// Limits how much freed memory glibc keeps. glibc allocates the smaller buffers, and SQLite's.
    /// Call this before there is a second thread.
    ///
    /// By default, once a large buffer has been freed, glibc allocates later ones of that size from
    /// its heap. One small allocation above them then keeps the heap from shrinking. Before that
    /// first free, glibc keeps too little memory, so a stream of buffers causes a page fault for
    /// each of their pages.
    pub fn bound_the_heap() {
        #[cfg(target_env = "gnu")]
        for (setting, bytes) in
            [(libc::M_MMAP_THRESHOLD, 1 << 20), (libc::M_TRIM_THRESHOLD, 4 << 20)]
        {
            // SAFETY: `mallopt` takes no pointer, and no other thread is allocating.
            unsafe { libc::mallopt(setting, bytes) };
        }
    }

    /// Gives the heap's free pages back to the kernel.
    pub fn trim_the_heap() {
        #[cfg(target_env = "gnu")]
        // SAFETY: it takes no pointer.
        unsafe {
            libc::malloc_trim(0)
        };
    }
}

/// The length of the mapping for a buffer of `size` bytes. `None` if the system allocates it.
fn mapping(size: usize, layout: Layout) -> Option<usize> {
    (size >= LARGE && layout.align() <= SMALLEST_PAGE).then(|| size.next_multiple_of(HUGE_PAGE))
}

/// Zeroed memory, or null.
fn map(length: usize) -> *mut u8 {
    let (access, kind) =
        (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
    // SAFETY: a new anonymous mapping changes no memory that is in use, and nor does the advice,
    // which a kernel without huge pages refuses.
    unsafe {
        let start = libc::mmap(ptr::null_mut(), length, access, kind, -1, 0);
        if start == libc::MAP_FAILED {
            return ptr::null_mut();
        }
        libc::madvise(start, length, libc::MADV_HUGEPAGE);
        start.cast()
    }
}

// SAFETY: the layout alone decides where a buffer comes from, and the caller gives the same layout
// again, so each buffer is resized and freed by what allocated it.
unsafe impl GlobalAlloc for Allocator {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are those that `System` needs.
        mapping(layout.size(), layout).map_or_else(|| unsafe { System.alloc(layout) }, map)
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as in `alloc`.
        mapping(layout.size(), layout).map_or_else(|| unsafe { System.alloc_zeroed(layout) }, map)
    }

    #[inline]
    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        // SAFETY: the caller has finished with the buffer.
        unsafe {
            match mapping(layout.size(), layout) {
                Some(length) => _ = libc::munmap(start.cast(), length),
                None => System.dealloc(start, layout),
            }
        }
    }

    unsafe fn realloc(&self, start: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller promises that `size` makes a valid layout, and gives up the old buffer
        // only if the result is not null.
        unsafe {
            match (mapping(layout.size(), layout), mapping(size, layout)) {
                (None, None) => System.realloc(start, layout, size),
                (Some(old), Some(new)) => {
                    let moved = libc::mremap(start.cast(), old, new, libc::MREMAP_MAYMOVE);
                    if moved == libc::MAP_FAILED { ptr::null_mut() } else { moved.cast() }
                }
                _ => {
                    let moved = self.alloc(Layout::from_size_align_unchecked(size, layout.align()));
                    if !moved.is_null() {
                        ptr::copy_nonoverlapping(start, moved, layout.size().min(size));
                        self.dealloc(start, layout);
                    }
                    moved
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[global_allocator]
    static ALLOCATOR: Allocator = Allocator;

    #[test]
    fn a_buffer_keeps_its_bytes_as_it_grows_into_a_mapping_and_shrinks_out_of_it() {
        let mut numbers = Vec::new();
        (0..LARGE as u32).for_each(|number| numbers.push(number));
        for length in [LARGE, LARGE / 4 + 1, LARGE / 4 - 1, 3] {
            numbers.truncate(length);
            numbers.shrink_to_fit();
            assert!(numbers.iter().copied().eq(0..length as u32));
        }
        assert!(vec![0u8; LARGE + 1].iter().all(|byte| *byte == 0));
    }
}
