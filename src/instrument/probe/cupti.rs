//! CUPTI's functions and record layouts, as far as they are the same from CUDA 11.8 to 13.
//!
//! cudarc's loader can pick a second copy or panic, and its enums are closed to values from
//! newer libraries, so the symbols are resolved here with plain integers. Tests pin the
//! numbers to cudarc's bindings, where those of CUDA 12.0 have them.

use std::ffi::{CStr, CString, c_char, c_void};
use std::os::unix::ffi::OsStrExt;
use std::ptr::NonNull;

use crate::{discovery, os};

pub type Status = u32;
pub const SUCCESS: Status = 0;
pub const HAS_SUBSCRIBER: Status = 39;

pub const KIND_MEMCPY: u32 = 1;
pub const KIND_DRIVER: u32 = 4;
pub const KIND_RUNTIME: u32 = 5;
/// The plain kernel kind would serialize the app's kernels.
pub const KIND_CONCURRENT_KERNEL: u32 = 10;
pub const KIND_PEER_MEMCPY: u32 = 22;
pub const DOMAIN_DRIVER: u32 = 1;
pub const PER_THREAD_BUFFERS: u32 = 9;
/// `cuCtxGetCurrent`.
pub const GET_CONTEXT: u32 = 304;

/// The driver functions that start kernels and graphs.
pub const KERNEL_LAUNCHES: [u32; 10] = [307, 442, 477, 478, 480, 514, 515, 652, 653, 819];

/// Those, and the ones that start copies. The runtime goes through them.
pub fn driver_launch_ids() -> impl Iterator<Item = u32> {
    let copies = [276..=293, 305..=306, 318..=321, 397..=410, 418..=427, 776..=779, 796..=799, 837..=840];
    KERNEL_LAUNCHES.into_iter().chain(copies.into_iter().flatten())
}

/// The runtime's functions that do. A driver call inside one of them gets no record of its own.
pub fn runtime_launch_ids() -> impl Iterator<Item = u32> {
    let kernels = [211, 214, 269, 270, 272, 311, 312, 430, 431, 505, 506];
    let copies =
        [31..=48, 144..=145, 160..=163, 215..=232, 245..=246, 249..=250, 482..=485, 509..=512, 554..=557];
    kernels.into_iter().chain(copies.into_iter().flatten())
}

#[repr(C)]
pub struct CallbackData {
    /// 0 on entry.
    pub site: u32,
    _name: *const c_char,
    /// The call's arguments, as words.
    pub arguments: *const *const u64,
    pub status: *const u32,
    _symbol: *const c_char,
    pub context: *mut c_void,
    _unused: [u64; 2],
    pub correlation: u32,
}

/// The start of every kernel record since CUDA 6.5.
#[repr(C)]
pub struct KernelRecord {
    _head: [u32; 4],
    pub start: u64,
    pub end: u64,
    _completed: u64,
    pub device: u32,
    _launch: [u32; 12],
    pub correlation: u32,
    _grid: u64,
    pub name: *const c_char,
}

#[repr(C)]
pub struct CopyRecord {
    _head: [u32; 2],
    pub bytes: u64,
    pub start: u64,
    pub end: u64,
    pub device: u32,
    _place: [u32; 2],
    pub correlation: u32,
    _peers: [u32; 3],
    pub peer_correlation: u32,
}

#[repr(C)]
pub struct ApiRecord {
    _head: [u32; 2],
    pub start: u64,
    _end_and_process: [u32; 3],
    pub thread: u32,
    pub correlation: u32,
}

pub type Callback = unsafe extern "C" fn(*mut c_void, u32, u32, *const CallbackData);
pub type BufferRequested = unsafe extern "C" fn(*mut *mut u8, *mut usize, *mut usize);
pub type BufferCompleted = unsafe extern "C" fn(*mut c_void, u32, *mut u8, usize, usize);
pub type EnableApi = unsafe extern "C" fn(u32, u8) -> Status;

/// The probe's functions that CUPTI is to call. They are passed down from the top layer, because they
/// reach every part of the probe.
#[derive(Clone, Copy)]
pub struct Callbacks {
    pub on_call: Callback,
    pub buffer_requested: BufferRequested,
    pub buffer_completed: BufferCompleted,
    /// The addresses of those that take `on_call`'s place for kernels: see `tap`.
    pub wrappers: fn() -> [usize; 4],
}

pub struct Cupti {
    version: u32,
    pub callbacks: Callbacks,
    pub subscribe: unsafe extern "C" fn(*mut usize, Callback, *mut c_void) -> Status,
    pub unsubscribe: unsafe extern "C" fn(usize) -> Status,
    pub enable_callback: unsafe extern "C" fn(u32, usize, u32, u32) -> Status,
    pub register_buffers: unsafe extern "C" fn(BufferRequested, BufferCompleted) -> Status,
    pub set_attribute: unsafe extern "C" fn(u32, *mut usize, *mut c_void) -> Status,
    pub enable: unsafe extern "C" fn(u32) -> Status,
    pub disable: unsafe extern "C" fn(u32) -> Status,
    pub flush: unsafe extern "C" fn(u32) -> Status,
    pub next_record: unsafe extern "C" fn(*mut u8, usize, *mut *const u32) -> Status,
    pub dropped_records: unsafe extern "C" fn(*mut c_void, u32, *mut usize) -> Status,
    pub timestamp: unsafe extern "C" fn(*mut u64) -> Status,
    pub register_clock: unsafe extern "C" fn(extern "C" fn() -> u64) -> Status,
    pub finalize: unsafe extern "C" fn() -> Status,
    device_id: unsafe extern "C" fn(*mut c_void, *mut u32) -> Status,
    /// For the driver and for the runtime. CUPTI 12.4 does not have them.
    pub enable_api: Option<[EnableApi; 2]>,
}

impl Cupti {
    pub fn load(callbacks: Callbacks) -> Result<Self, String> {
        let maps = std::fs::read("/proc/self/maps").unwrap_or_default();
        let explicit = std::env::var_os("GPUSPAN_CUPTI").map(Into::into);
        let mut first_refusal = None;
        for path in discovery::candidates(&String::from_utf8_lossy(&maps), explicit) {
            let name = CString::new(path.as_os_str().as_bytes()).ok();
            let Some(library) = name.and_then(|name| os::open_library(&name, false)) else { continue };
            match Self::bind(library, callbacks) {
                Ok(cupti) => return Ok(cupti),
                Err(refusal) => _ = first_refusal.get_or_insert(refusal),
            }
        }
        Err(first_refusal.unwrap_or_else(|| {
            "CUPTI was not found. Install nvidia-cuda-cupti (for CUDA 12: nvidia-cuda-cupti-cu12) beside \
             the app, or set GPUSPAN_CUPTI to the library's path"
                .into()
        }))
    }

    fn bind(library: NonNull<c_void>, callbacks: Callbacks) -> Result<Self, String> {
        // SAFETY: each field has the signature that cupti.h gives its function.
        unsafe {
            let mut version = 0;
            match symbol::<unsafe extern "C" fn(*mut u32) -> Status>(library, c"cuptiGetVersion")?(
                &mut version,
            ) {
                SUCCESS if is_supported(version) => {}
                SUCCESS => {
                    return Err(format!(
                        "CUPTI's API version is {version}, and gpuspan reads those of CUDA 11.8 to 13"
                    ));
                }
                status => return Err(refusal_to_start(status)),
            }
            let driver = symbol(library, c"cuptiActivityEnableDriverApi").ok();
            let runtime = symbol(library, c"cuptiActivityEnableRuntimeApi").ok();
            Ok(Self {
                version,
                callbacks,
                subscribe: symbol(library, c"cuptiSubscribe")?,
                unsubscribe: symbol(library, c"cuptiUnsubscribe")?,
                enable_callback: symbol(library, c"cuptiEnableCallback")?,
                register_buffers: symbol(library, c"cuptiActivityRegisterCallbacks")?,
                set_attribute: symbol(library, c"cuptiActivitySetAttribute")?,
                enable: symbol(library, c"cuptiActivityEnable")?,
                disable: symbol(library, c"cuptiActivityDisable")?,
                flush: symbol(library, c"cuptiActivityFlushAll")?,
                next_record: symbol(library, c"cuptiActivityGetNextRecord")?,
                dropped_records: symbol(library, c"cuptiActivityGetNumDroppedRecords")?,
                timestamp: symbol(library, c"cuptiGetTimestamp")?,
                register_clock: symbol(library, c"cuptiActivityRegisterTimestampCallback")?,
                finalize: symbol(library, c"cuptiFinalize")?,
                device_id: symbol(library, c"cuptiGetDeviceId")?,
                enable_api: driver.zip(runtime).map(Into::into),
            })
        }
    }

    /// # Safety
    /// `context` must be null or a live context.
    pub unsafe fn device_of(&self, context: *mut c_void) -> Option<u32> {
        let mut ordinal = 0;
        // SAFETY: the caller vouches for the context, and the pointer is to a local.
        (!context.is_null() && unsafe { (self.device_id)(context, &mut ordinal) } == SUCCESS)
            .then_some(ordinal)
    }

    /// Before CUDA 12.6, apps crashed when CUPTI started again.
    pub fn survives_finalizing(&self) -> bool {
        self.version >= 24
    }
}

/// API versions are 18 in CUDA 11.8, 18 to 28 in CUDA 12, and 13xxxx in CUDA 13. Records of another
/// major version might have other layouts, and reading them could crash the app.
fn is_supported(version: u32) -> bool {
    matches!(version, 18..100 | 130_000..140_000)
}

pub fn refusal_to_start(status: Status) -> String {
    format!("CUPTI refused to start (error {status}). Check that it is not newer than the driver")
}

/// # Safety
/// `F` must be the type of a pointer to that function.
unsafe fn symbol<F: Copy>(library: NonNull<c_void>, name: &CStr) -> Result<F, String> {
    // SAFETY: the handle is open, and the caller vouches for the type.
    unsafe {
        let address = NonNull::new(libc::dlsym(library.as_ptr(), name.as_ptr()));
        let address =
            address.ok_or_else(|| format!("this CUPTI has no {name:?}. Use the one of CUDA 12 or 13"))?;
        Ok(std::mem::transmute_copy(&address))
    }
}

#[cfg(test)]
mod tests {
    use std::mem::offset_of;

    use cudarc::cupti::sys::{CUpti_ActivityKind as Kind, *};

    use super::*;

    macro_rules! same_offsets {
        ($ours:ty, $theirs:ty: $($our_field:ident = $their_field:ident),*) => {
            $(assert_eq!(offset_of!($ours, $our_field), offset_of!($theirs, $their_field), stringify!($our_field));)*
            assert!(size_of::<$ours>() <= size_of::<$theirs>());
        };
    }

    #[test]
    fn layouts_match_nvidias() {
        same_offsets!(CallbackData, CUpti_CallbackData: site = callbackSite, correlation = correlationId,
            arguments = functionParams, status = functionReturnValue, context = context);
        same_offsets!(KernelRecord, CUpti_ActivityKernel9:
            start = start, end = end, device = deviceId, correlation = correlationId, name = name);
        same_offsets!(CopyRecord, CUpti_ActivityMemcpy5:
            bytes = bytes, start = start, end = end, device = deviceId, correlation = correlationId);
        same_offsets!(CopyRecord, CUpti_ActivityMemcpyPtoP4:
            bytes = bytes, start = start, end = end, device = deviceId, peer_correlation = correlationId);
        same_offsets!(ApiRecord, CUpti_ActivityAPI: start = start, thread = threadId, correlation = correlationId);
    }

    #[test]
    fn numbers_match_nvidias() {
        assert_eq!(GET_CONTEXT, CUPTI_DRIVER_TRACE_CBID_cuCtxGetCurrent as u32);
        use CUpti_driver_api_trace_cbid::*;

        assert_eq!(KIND_MEMCPY, Kind::CUPTI_ACTIVITY_KIND_MEMCPY as u32);
        assert_eq!(KIND_DRIVER, Kind::CUPTI_ACTIVITY_KIND_DRIVER as u32);
        assert_eq!(KIND_RUNTIME, Kind::CUPTI_ACTIVITY_KIND_RUNTIME as u32);
        assert_eq!(KIND_CONCURRENT_KERNEL, Kind::CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL as u32);
        assert_eq!(KIND_PEER_MEMCPY, Kind::CUPTI_ACTIVITY_KIND_MEMCPY2 as u32);
        assert_eq!(DOMAIN_DRIVER, CUpti_CallbackDomain::CUPTI_CB_DOMAIN_DRIVER_API as u32);
        assert_eq!(HAS_SUBSCRIBER, CUptiResult::CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED as u32);
        for id in [
            CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel,
            CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel_ptsz,
            CUPTI_DRIVER_TRACE_CBID_cuLaunchKernelEx,
            CUPTI_DRIVER_TRACE_CBID_cuLaunchKernelEx_ptsz,
            CUPTI_DRIVER_TRACE_CBID_cuLaunchCooperativeKernel,
            CUPTI_DRIVER_TRACE_CBID_cuGraphLaunch,
            CUPTI_DRIVER_TRACE_CBID_cuGraphLaunch_ptsz,
            CUPTI_DRIVER_TRACE_CBID_cuMemcpyAsync,
            CUPTI_DRIVER_TRACE_CBID_cuMemcpyHtoDAsync_v2,
            CUPTI_DRIVER_TRACE_CBID_cuMemcpyDtoHAsync_v2_ptsz,
            CUPTI_DRIVER_TRACE_CBID_cuMemcpyPeerAsync,
        ] {
            assert!(driver_launch_ids().any(|ours| ours == id as u32), "{id:?}");
        }
    }
}
