//! Replaces pointers to a function in the static data of the app's libraries.

use std::ffi::{CStr, CString, c_int, c_void};
use std::ops::Range;
use std::ptr;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::os;

/// Tables that are filled at run time lie in a segment's zeroed end, or shortly before it. The rest can
/// be hundreds of megabytes of kernels.
const BEFORE_ZEROED: usize = 1 << 20;
/// These must go on calling the driver itself.
const LEFT_ALONE: [&str; 3] = ["libcuda.so", "libcupti", "libnvidia-"];

/// Replaces the first address of each pair by the second, and returns how often it did.
///
/// # Safety
/// Each new function must do all that the old one does, for as long as the process lives.
pub unsafe fn replace(swaps: &[(usize, usize)]) -> usize {
    let mut segments = Vec::<(CString, Range<usize>)>::new();
    // SAFETY: the callback is given the list that it expects.
    unsafe { libc::dl_iterate_phdr(Some(list_segments), ptr::from_mut(&mut segments).cast()) };
    let own = ptr::from_ref(&OWN_DATA).addr();
    // A handle waits until its library is fully loaded, and then keeps it so. Only then is it known what is writable.
    let pin = |(name, segment): (CString, _)| Some((os::open_library(&name, true)?, segment));
    let pinned: Vec<_> = segments.into_iter().filter(|(_, it)| !it.contains(&own)).filter_map(pin).collect();
    let (writable, mut replaced) = (writable_ranges(), 0);
    for (library, segment) in pinned {
        for range in &writable {
            let part = segment.start.max(range.start)..segment.end.min(range.end);
            // SAFETY: the part is mapped and writable, and the caller vouches for the functions.
            replaced +=
                pages_in_use(part).into_iter().map(|page| unsafe { swap(page, swaps) }).sum::<usize>();
        }
        // SAFETY: the handle is ours.
        unsafe { libc::dlclose(library.as_ptr()) };
    }
    replaced
}

/// It lies in the probe's own zeroed data.
static OWN_DATA: AtomicUsize = AtomicUsize::new(0);

/// The loader is locked meanwhile, so this only takes notes.
unsafe extern "C" fn list_segments(library: *mut libc::dl_phdr_info, _: usize, list: *mut c_void) -> c_int {
    // SAFETY: the loader describes a loaded library, and `replace` passes its list.
    let (name, base, headers, list) = unsafe {
        let libc::dl_phdr_info { dlpi_name, dlpi_addr, dlpi_phdr, dlpi_phnum, .. } = *library;
        let headers = std::slice::from_raw_parts(dlpi_phdr, dlpi_phnum.into());
        (CStr::from_ptr(dlpi_name), dlpi_addr, headers, &mut *list.cast::<Vec<(CString, Range<usize>)>>())
    };
    if LEFT_ALONE.iter().any(|part| name.to_string_lossy().contains(part)) {
        return 0;
    }
    for header in headers.iter().filter(|it| it.p_type == libc::PT_LOAD && it.p_flags & libc::PF_W != 0) {
        let start = base.wrapping_add(header.p_vaddr) as usize;
        let skipped = (header.p_filesz as usize).saturating_sub(BEFORE_ZEROED);
        list.push((name.to_owned(), start + skipped..start + header.p_memsz as usize));
    }
    0
}

/// The loader protects a part of each segment once it is filled in, and an app may protect more.
fn writable_ranges() -> Vec<Range<usize>> {
    let maps = std::fs::read("/proc/self/maps").unwrap_or_default();
    let range = |line: &str| {
        let (start, end) = line.split_once(" rw-p ")?.0.split_once('-')?;
        Some(usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?)
    };
    String::from_utf8_lossy(&maps).lines().filter_map(range).collect()
}

/// A page that was never touched holds no pointer, and cuBLAS has 88 MB of them.
fn pages_in_use(range: Range<usize>) -> Vec<Range<usize>> {
    if range.is_empty() {
        return Vec::new();
    }
    // SAFETY: it has no preconditions.
    let size = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    let first = range.start / size * size;
    let mut states = vec![0_u8; (range.end - first).div_ceil(size)];
    // SAFETY: there is a state for each page. If the call fails, none counts as used.
    unsafe { libc::mincore(ptr::with_exposed_provenance_mut(first), range.end - first, states.as_mut_ptr()) };
    let used = (first..).step_by(size).zip(states).filter(|(_, state)| state & 1 != 0);
    used.map(|(page, _)| page.max(range.start)..(page + size).min(range.end)).collect()
}

/// # Safety
/// The range must be mapped and writable.
unsafe fn swap(range: Range<usize>, swaps: &[(usize, usize)]) -> usize {
    const WORD: usize = size_of::<usize>();
    let words = (range.start.next_multiple_of(WORD)..range.end / WORD * WORD).step_by(WORD);
    let is_swapped = |address: &usize| {
        // SAFETY: the word is aligned and mapped. A thread that reads it gets one whole pointer or the other.
        let word = unsafe { AtomicUsize::from_ptr(ptr::with_exposed_provenance_mut(*address)) };
        let found = word.load(Ordering::Relaxed);
        swaps.iter().find(|(old, _)| *old == found).is_some_and(|(old, new)| {
            word.compare_exchange(*old, *new, Ordering::SeqCst, Ordering::Relaxed).is_ok()
        })
    };
    words.filter(is_swapped).count()
}
