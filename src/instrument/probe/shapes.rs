//! Tells launches apart well enough that those of one shape take the same time.
//!
//! A function and its grid are not enough: cuBLAS runs products of very different sizes with the
//! same ones. What a thread has just launched says where in the model it is, and the tensors that
//! it has just allocated say how large the input is.

use std::cell::RefCell;
use std::hash::{BuildHasher, Hash};

use rustc_hash::FxBuildHasher;

use crate::cupti::CallbackData;

/// `cuLaunchKernel` and its cooperative form.
const LAUNCH: [u32; 4] = [307, 442, 477, 478];
const LAUNCH_WITH_CONFIG: [u32; 2] = [652, 653];
/// The copies of one range, whose third argument is its size.
const COPY: [u32; 16] = [276, 277, 278, 279, 280, 281, 305, 306, 397, 398, 399, 408, 418, 421, 422, 423];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Shape {
    /// This function and the seven before it. With three, attention missed the size of its KV cache. Also
    /// roughly how much of `size` is this launch's own, which tells attention's prefill from its decoding.
    pub site: u64,
    /// Those eight, with all launches by `cuLaunchKernelEx` alike. cuBLAS and cuDNN use that for kernels
    /// which they choose from hundreds by the input's size, so a new size has new sites in known places.
    pub place: u64,
    pub function: u64,
    /// For a kernel, the threads and newly allocated bytes of those eight. For a copy, its bytes.
    pub size: u64,
    pub is_graph: bool,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Dimensions {
    pub grid: [u32; 3],
    pub block: [u32; 3],
}

#[derive(Clone, Copy)]
struct Step {
    function: u64,
    /// The same for all chosen kernels.
    fixed_function: u64,
    size: u64,
}

/// A thread's last launches. Its hashes and its sum roll on, since each launch of the app waits for them.
struct Trail {
    steps: [Step; TRAIL_STEPS],
    oldest: usize,
    all: Step,
    /// Since the last launch.
    allocated: u64,
}

const TRAIL_STEPS: usize = 8;
const NO_STEP: Step = Step { function: 0, fixed_function: 0, size: 0 };
const NO_TRAIL: Trail = Trail { steps: [NO_STEP; TRAIL_STEPS], oldest: 0, all: NO_STEP, allocated: 0 };

thread_local! {
    static TRAIL: RefCell<Trail> = const { RefCell::new(NO_TRAIL) };
}

pub fn note_allocation(bytes: u64) {
    TRAIL.with_borrow_mut(|trail| trail.allocated = trail.allocated.saturating_add(bytes));
}

/// A job's shapes must not depend on what its thread did before.
pub fn forget_trail() {
    TRAIL.set(NO_TRAIL);
}

pub fn is_one_kernel(id: u32) -> bool {
    LAUNCH.contains(&id) || LAUNCH_WITH_CONFIG.contains(&id)
}

/// `None` for graphs and the rarer copies.
///
/// # Safety
/// `call` must be CUPTI's data for the driver function `id`.
pub unsafe fn of_launch(id: u32, call: &CallbackData) -> Option<Shape> {
    // SAFETY: each argument that is read is one that its function has.
    unsafe {
        let (context, argument) = (call.context.addr(), |place| call.arguments.add(place));
        if let Some(bytes) = copied_bytes(id, call) {
            let function = hash((context, id));
            Some(Shape { size: bytes, ..follow(Step { function, fixed_function: function, size: bytes }) })
        } else if LAUNCH.contains(&id) {
            Some(of_kernel(context, argument(0).read().addr(), argument(1).cast::<Dimensions>().read()))
        } else {
            LAUNCH_WITH_CONFIG.contains(&id).then(|| of_chosen_kernel(context, argument(1).read().addr()))
        }
    }
}

/// One handle of a function serves all devices, which the context tells apart.
pub fn of_kernel(context: usize, function: usize, Dimensions { grid, block }: Dimensions) -> Shape {
    let threads = grid.iter().chain(&block).fold(1_u64, |all, side| all.saturating_mul((*side).into()));
    let function = hash((context, function));
    follow(Step { function, fixed_function: function, size: threads })
}

/// Its grid says more of the choice than of the input.
pub fn of_chosen_kernel(context: usize, function: usize) -> Shape {
    follow(Step { function: hash((context, function)), fixed_function: context as u64, size: 0 })
}

/// A graph does the same wherever it is launched.
pub fn of_graph(serial: u64) -> Shape {
    let key = hash(("graph", serial));
    Shape { site: key, place: key, function: key, size: 1, is_graph: true }
}

/// # Safety
/// `call` must be CUPTI's data for the driver function `id`.
pub unsafe fn copied_bytes(id: u32, call: &CallbackData) -> Option<u64> {
    // SAFETY: these functions have a third argument, which is 64 bits wide.
    COPY.contains(&id).then(|| unsafe { call.arguments.add(2).read() }.addr() as u64)
}

fn hash(value: impl Hash) -> u64 {
    FxBuildHasher.hash_one(value)
}

/// The hash of a trail, after one step has come and the oldest has gone.
fn roll(all: u64, newest: u64, oldest: u64) -> u64 {
    const BASE: u64 = 0x9e37_79b9_7f4a_7c15;
    const OLDEST: u64 = BASE.wrapping_pow(TRAIL_STEPS as u32);
    all.wrapping_mul(BASE).wrapping_add(newest).wrapping_sub(oldest.wrapping_mul(OLDEST))
}

/// Adds a launch to this thread's trail, and returns the shape of the whole.
fn follow(step: Step) -> Shape {
    TRAIL.with_borrow_mut(|Trail { steps, oldest, all, allocated }| {
        let size = step.size.saturating_add(std::mem::take(allocated)).min(u64::MAX / TRAIL_STEPS as u64);
        let gone = std::mem::replace(&mut steps[*oldest], Step { size, ..step });
        *oldest = (*oldest + 1) % TRAIL_STEPS;
        *all = Step {
            function: roll(all.function, step.function, gone.function),
            fixed_function: roll(all.fixed_function, step.fixed_function, gone.fixed_function),
            size: all.size - gone.size + size,
        };
        let own_part = (all.size / size.max(1)).max(1).ilog2() / 2;
        Shape {
            site: all.function ^ u64::from(own_part),
            place: all.fixed_function,
            function: step.function,
            size: all.size,
            is_graph: false,
        }
    })
}

#[cfg(test)]
mod tests {
    use std::mem::offset_of;

    use cudarc::cupti::sys::CUpti_driver_api_trace_cbid::*;
    use cudarc::cupti::sys::*;

    use super::*;

    #[test]
    fn numbers_and_layouts_match_nvidias() {
        let theirs = [
            CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel,
            CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel_ptsz,
            CUPTI_DRIVER_TRACE_CBID_cuLaunchCooperativeKernel,
            CUPTI_DRIVER_TRACE_CBID_cuLaunchCooperativeKernel_ptsz,
            CUPTI_DRIVER_TRACE_CBID_cuLaunchKernelEx,
            CUPTI_DRIVER_TRACE_CBID_cuLaunchKernelEx_ptsz,
            CUPTI_DRIVER_TRACE_CBID_cuMemcpyHtoD_v2,
            CUPTI_DRIVER_TRACE_CBID_cuMemcpyHtoDAsync_v2,
            CUPTI_DRIVER_TRACE_CBID_cuMemcpyDtoH_v2,
            CUPTI_DRIVER_TRACE_CBID_cuMemcpyDtoHAsync_v2,
            CUPTI_DRIVER_TRACE_CBID_cuMemcpyDtoD_v2,
            CUPTI_DRIVER_TRACE_CBID_cuMemcpyDtoDAsync_v2,
            CUPTI_DRIVER_TRACE_CBID_cuMemcpy,
            CUPTI_DRIVER_TRACE_CBID_cuMemcpyAsync,
            CUPTI_DRIVER_TRACE_CBID_cuMemcpyHtoD_v2_ptds,
            CUPTI_DRIVER_TRACE_CBID_cuMemcpyDtoH_v2_ptds,
            CUPTI_DRIVER_TRACE_CBID_cuMemcpyDtoD_v2_ptds,
            CUPTI_DRIVER_TRACE_CBID_cuMemcpy_ptds,
            CUPTI_DRIVER_TRACE_CBID_cuMemcpyAsync_ptsz,
            CUPTI_DRIVER_TRACE_CBID_cuMemcpyHtoDAsync_v2_ptsz,
            CUPTI_DRIVER_TRACE_CBID_cuMemcpyDtoHAsync_v2_ptsz,
            CUPTI_DRIVER_TRACE_CBID_cuMemcpyDtoDAsync_v2_ptsz,
        ];
        assert_eq!([&LAUNCH[..], &LAUNCH_WITH_CONFIG, &COPY].concat(), theirs.map(|id| id as u32));
        let block = 8 + offset_of!(Dimensions, block);
        assert_eq!(offset_of!(cuLaunchKernel_params, blockDimX), block);
        assert_eq!(offset_of!(cuLaunchCooperativeKernel_params, blockDimX), block);
        assert_eq!(offset_of!(cuLaunchKernelEx_params, f), 8);
        assert_eq!(offset_of!(cuMemcpyAsync_params, ByteCount), 16);
        assert_eq!(offset_of!(cuMemcpyDtoHAsync_v2_params, ByteCount), 16);
    }

    const WARP: Dimensions = Dimensions { grid: [1; 3], block: [32, 1, 1] };

    #[test]
    fn one_kernel_differs_by_what_came_before_it() {
        let after = |before, bytes| {
            forget_trail();
            of_kernel(1, before, WARP);
            note_allocation(bytes);
            of_kernel(1, 9, WARP)
        };
        assert_eq!(after(7, 5000), Shape { size: 5064, ..after(7, 1000) });
        assert_ne!(after(7, 1000).site, after(8, 1000).site);
        assert_ne!(after(7, 1000).place, after(8, 1000).place);
    }

    #[test]
    fn only_the_last_eight_launches_count_and_their_order_does() {
        let after = |functions: &[usize]| {
            forget_trail();
            functions.iter().fold(Shape::default(), |_, function| of_kernel(1, *function, WARP))
        };
        let eight = after(&[1, 2, 3, 4, 5, 6, 7, 8]);
        assert_eq!((after(&[9, 9, 5, 1, 2, 3, 4, 5, 6, 7, 8]), eight.size), (eight, 8 * 32));
        assert_ne!(after(&[9, 2, 3, 4, 5, 6, 7, 8]).place, eight.place);
        assert_ne!(after(&[2, 1, 3, 4, 5, 6, 7, 8]).place, eight.place);
    }

    #[test]
    fn a_small_result_from_a_large_input_has_a_site_of_its_own() {
        let attention = |cache, result| {
            forget_trail();
            note_allocation(cache);
            of_kernel(1, 7, WARP);
            note_allocation(result);
            of_kernel(1, 9, WARP)
        };
        let (prefill, decoding) = (attention(5_000_000, 1_000_000), attention(5_993_000, 7000));
        assert_eq!((prefill.place, prefill.size), (decoding.place, decoding.size));
        assert_ne!(prefill.site, decoding.site);
        assert_eq!(attention(10_000_000, 2_000_000).site, prefill.site);
    }

    #[test]
    fn chosen_kernels_share_a_place_on_one_device() {
        let shape = |context, function| {
            forget_trail();
            of_chosen_kernel(context, function)
        };
        assert_ne!(shape(1, 7).site, shape(1, 8).site);
        assert_eq!(shape(1, 7).place, shape(1, 8).place);
        assert_ne!(shape(1, 7).place, shape(2, 7).place);
    }
}
