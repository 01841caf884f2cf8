//! The words that start a message, library by library.

use std::ops::Range;
use std::sync::LazyLock;

use regex::bytes::RegexSet;

use self::Family::*;
use super::pattern::Pattern;
use crate::model::FailureKind::{self, Crash, DeviceFault, DeviceOom, HostOom};

/// Who prints a message. It decides where the figures are, and which messages can be one failure.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Family {
    Torch,
    TorchAsync,
    TorchTooLarge,
    TorchNvml,
    /// CUDA's or HIP's own error string.
    Runtime,
    MathLibrary,
    Ascend,
    Xla,
    Onnx,
    CTranslate2,
    CuPy,
    Paddle,
    Ggml,
    Vllm,
    TensorRt,
    HostAllocator,
    Killer,
    /// An exception's class, which says less than any text beside it.
    Class,
    /// Words that anyone may use for any failure of their kind.
    Anyone,
    /// C++'s `terminate`, whose reason comes on the next line.
    Terminate,
    /// How a process ends when it has not handled the failure before.
    Aftermath,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Meaning {
    Failure(FailureKind),
    /// It holds a failure's words, and is none.
    Harmless,
    /// The family's message just before was no failure of its own.
    Retraction,
    /// The family's last message is still being printed.
    Continuation,
    /// A traceback's frame that pins host memory, for which CUDA reports the same error as for a device.
    Pinning,
}

pub struct Form {
    pub meaning: Meaning,
    pub family: Family,
    pub is_doubtful: bool,
    /// Whether advice and warnings quote these words too.
    pub is_quotable: bool,
    pub pattern: Pattern,
}

const fn cue(meaning: Meaning, family: Family, pattern: &'static str) -> Form {
    Form { meaning, family, is_doubtful: false, is_quotable: false, pattern: Pattern::new(pattern) }
}

const fn exact(kind: FailureKind, family: Family, pattern: &'static str) -> Form {
    cue(Meaning::Failure(kind), family, pattern)
}

const fn quotable(kind: FailureKind, family: Family, pattern: &'static str) -> Form {
    let mut form = exact(kind, family, pattern);
    form.is_quotable = true;
    form
}

const fn doubtful(mut form: Form) -> Form {
    form.is_doubtful = true;
    form
}

/// A line with none of these has no form. They are plain strings, so the search is one vectorized pass.
pub static KEYWORDS: Pattern = Pattern::new(concat!(
    r"emory|EMORY|lloc|LLOC|OOM|oom-|oom_|illed|NVML_|207001|EL0004|tactic|C\+\+|gpuspan:",
    r"|cudaError|CUDA_ERROR|hipError|llegal|isaligned|launch|triggered|ECC|NVLink|fallen|Xid|Assertion|lost",
    r"|egmentation|egfault|Abort|dumped|terminate|atal|SIG|GGML_|xited|Bus",
));

/// Of forms that overlap, the one that starts first wins, then the one listed first.
#[rustfmt::skip]
pub static FORMS: [Form; 57] = [
    // Host memory comes first, since these can hold a device's words.
    exact(HostOom, HostAllocator, r"DefaultCPUAllocator: (?:can't allocate|not enough) memory"),
    exact(HostOom, HostAllocator, r"Unable to allocate <size> for an array"),
    exact(HostOom, HostAllocator, r"failed to alloc \d+ bytes on host.*|not allocate pinned host memory of size"),
    exact(HostOom, HostAllocator, r"(?:cudaHostAlloc|cudaMallocHost|cuMemHostAlloc|cuMemAllocHost|hipHostMalloc).{0,80}(?:out of memory|OUT_OF_MEMORY|MemoryAllocation)"),
    exact(HostOom, HostAllocator, r"memory allocation of \d+ bytes failed|Insufficient memory\) Failed to allocate \d+ bytes"),
    exact(HostOom, Xla, r"OOM when allocating tensor.{0,200}(?:device:CPU:|by allocator (?:\w*cpu|\w+_host))"),
    exact(HostOom, Xla, r"Allocator \((?:\w*(?:cpu|host)\w*)\) ran out of memory trying to allocate \S+ (?:\(rounded|Current)"),
    exact(HostOom, Xla, r"RESOURCE_EXHAUSTED: Out of memory allocating \d+ bytes"),
    quotable(HostOom, Anyone, r"std::bad_alloc|\[Errno 12\] Cannot allocate memory|fatal error: runtime: out of memory"),
    exact(HostOom, Killer, r"[Oo]ut of memory(?: \(\w+\))?: Kill(?:ed)? process \d+|invoked oom-killer|oom-kill:constraint=|oom_reaper: reaped"),
    exact(HostOom, Killer, r"Detected \d+ oom[-_]kill event|Failed with result 'oom-kill'|killed by the OOM killer|killed due to (?:the node running low on memory|memory pressure)"),
    cue(Meaning::Harmless, Killer, r#""?OOMKilled["']?\s*[:=]\s*(?i:false)"#),
    quotable(HostOom, Killer, r#""?OOMKilled"#),
    doubtful(quotable(HostOom, Killer, r#"DataLoader worker \(pid \d+\) is killed by signal: Killed|(?:^|[:|\]"]\s*|\dZ )Killed(?:: 9)?\s*$|^Killed"|\d Killed\s\s"#)),
    doubtful(quotable(HostOom, Aftermath, r"[Ee]xited (?:with (?:exit )?code 137|\(137\))|was sent SIGKILL! Perhaps out of memory")),
    quotable(HostOom, Class, r#"(?:\b|_Array)MemoryError(?::|\(\)|["']|\s*$)|(?:java\.lang|ray\.exceptions)\.OutOfMemoryError"#),
    // Paddle raises MemoryError for a device too.
    cue(Meaning::Retraction, Class, r"C\+\+ Traceback \(most recent"),
    cue(Meaning::Pinning, Runtime, r"\.pin_memory\("),

    exact(DeviceOom, TorchTooLarge, r"(?:CUDA|HIP) out of memory\. Tried to allocate more than 1EB"),
    exact(DeviceOom, Torch, r"(?:CUDA|HIP|NPU|XPU) out of memory\. Tried to allocate \d"),
    exact(DeviceOom, TorchAsync, r#"Allocation on device(?: \S+ would exceed allowed memory|(?: \d+)?\s*(?:["']|$))"#),
    doubtful(exact(DeviceOom, TorchNvml, r"NVML_SUCCESS == r INTERNAL ASSERT FAILED at .{0,200}CUDACachingAllocator")),
    doubtful(quotable(DeviceOom, MathLibrary, r"(?:CU|HIP)(?:BLAS|DNN|SOLVER|SPARSE)_STATUS_ALLOC_FAILED|CUFFT_ALLOC_FAILED|CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED")),
    exact(DeviceOom, Ascend, r"error code is:? 207001|EL0004\)?:.{0,80}Failed to allocate memory"),
    exact(DeviceOom, Xla, r"OOM when allocating tensor (?:with|of) shape"),
    exact(DeviceOom, Xla, r"(?:Allocator \(\w+\) r|R)an out of memory trying to allocate \S+ (?:\(rounded to|Current allocation|See logs)"),
    exact(DeviceOom, Xla, r"(?:RESOURCE_EXHAUSTED: )?Out of memory while trying to allocate \d|Failed to allocate request for \S+ \(\d+B\) on device"),
    // XLA retries with less, and at the info level says only that.
    doubtful(exact(DeviceOom, Xla, r"(?:\bE\d{4}|:\sE) .{0,160}failed to allocate \S+ \(\d+ bytes\) from device.*")),
    cue(Meaning::Harmless, Xla, r"failed to allocate \S+ \(\d+ bytes\) from device.*"),
    doubtful(quotable(DeviceOom, Xla, r"RESOURCE_EXHAUSTED: Out of memory|ResourceExhaustedError.{0,160}failed to allocate memory")),
    cue(Meaning::Continuation, Xla, r"bfc_allocator\.cc:\d+\] (?:InUse|Free|Bin|\d+ Chunks)"),
    // The arena serves the CPU as well.
    doubtful(exact(DeviceOom, Onnx, r"Failed to allocate memory for requested buffer of size|Available memory of \d+ is smaller than requested bytes")),
    exact(DeviceOom, Onnx, r"(?:CUDA|HIP) failure 2: out of memory"),
    quotable(DeviceOom, CTranslate2, r"CUDA failed with error out of memory"),
    exact(DeviceOom, CuPy, r"Out of memory allocating [\d,]+ bytes \(allocated so far|out of memory to allocate \d+ bytes"),
    exact(DeviceOom, Paddle, r"Out of memory error on GPU \d"),
    exact(DeviceOom, Ggml, r"allocating <size> on device \d+: cudaMalloc failed(?:: out of memory)?"),
    quotable(DeviceOom, Anyone, r"(?:cudaMalloc|hipMalloc|cuMemAlloc)\w* failed: out of memory"),
    exact(DeviceOom, Vllm, r"Free memory on device (?:\w+:\d+ )?\([^)]*\) on startup is less than|No available memory for the cache blocks"),
    exact(DeviceOom, TensorRt, r"Cuda Runtime \(out of memory\)|Requested amount of GPU memory \(\d+ bytes\) could not|Error Code \d+: OutOfMemory"),
    cue(Meaning::Retraction, TensorRt, r"Skipping tactic\b.*"),
    quotable(DeviceOom, Runtime, r"(?i:(?:CUDA|HIP|ROCm) (?:runtime )?(?:error|failure)(?: \(?2\)?)?\s?:? '?out of memory)|CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation|hipErrorOutOfMemory"),
    quotable(DeviceOom, Anyone, r"(?i:(?:CUDA|HIP|NPU|XPU|GPU) (?:ran )?out of memory)"),
    quotable(DeviceOom, Class, r#"(?:torch|cupy|c10)[\w.:]*OutOfMemoryError(?::|\(\)|["']|\s*$)"#),
    doubtful(quotable(DeviceOom, Class, r#"\bOutOfMemoryError(?::|\(\)|["']|\s*$)"#)),

    quotable(DeviceFault, Anyone, r"an illegal (?:memory access|instruction) was encountered|device-side assert triggered|unspecified launch failure|the launch timed out and was terminated"),
    quotable(DeviceFault, Anyone, r"(?i:(?:CUDA|HIP) (?:runtime )?(?:error|failure|failed)).{0,24}misaligned address|uncorrectable (?:ECC|NVLink) error (?:encountered|detected)"),
    quotable(DeviceFault, Anyone, r"CUDA_ERROR_(?:ILLEGAL_ADDRESS|ILLEGAL_INSTRUCTION|MISALIGNED_ADDRESS|LAUNCH_FAILED|LAUNCH_TIMEOUT|ECC_UNCORRECTABLE|HARDWARE_STACK_ERROR|ASSERT)\b"),
    quotable(DeviceFault, Anyone, r"(?:cuda|hip)Error(?:IllegalAddress|IllegalInstruction|MisalignedAddress|LaunchFailure|LaunchTimeout|ECCUncorrectable|Assert)\b"),
    quotable(DeviceFault, Anyone, r"has fallen off the bus|GPU is lost|Memory access fault by GPU node|thread: \[\d+,\d+,\d+\] Assertion"),
    // The clean-up after a kill, a row that was remapped, and corrected ECC errors.
    cue(Meaning::Harmless, Anyone, r"NVRM: Xid \([^)]*\): (?:45|63|92),.*"),
    exact(DeviceFault, Anyone, r"NVRM: Xid \([^)]*\): \d+"),

    exact(Crash, Terminate, r"terminate called (?:after throwing|without an active|recursively)"),
    quotable(Crash, Aftermath, r#"Aborted \(core dumped\)|(?:^|[:|\]"]\s*|\dZ )Aborted\s*$|^Aborted"|\d Aborted\s\s|Fatal Python error: Aborted|SIGABRT: abort|GGML_ASSERT[:(]"#),
    quotable(Crash, Aftermath, r"(?:[Ss]ignal:? (?:\d+ )?[(<]?|[Ss]ignals\.|was sent )SIG(?:ABRT|SEGV|BUS|ILL|FPE)\b|[Ee]xited (?:with (?:exit )?code 13[49]|\(13[49]\))|code=dumped, status="),
    quotable(Crash, Anyone, r#"(?:Segmentation fault|Bus error|Illegal instruction)(?:: \d+|\s*$|\s\s|")|\(core dumped\)|segfault at [0-9a-f]+ ip|SIGSEGV: segmentation"#),
    quotable(Crash, Anyone, r"Fatal Python error: |Windows fatal exception: access violation|DataLoader worker \(pid \d+\) is killed by signal: (?:Seg|Bus|Abort|Illegal)"),
];

static ANY_FORM: LazyLock<RegexSet> = LazyLock::new(|| {
    RegexSet::new(FORMS.iter().map(|form| form.pattern.expanded())).expect("the patterns are constants")
});

/// The forms in a line, in order and with no overlap.
pub fn find(line: &[u8]) -> Vec<(&'static Form, Range<usize>)> {
    let mut found = Vec::new();
    for form in ANY_FORM.matches(line).iter().map(|index| &FORMS[index]) {
        found.extend(form.pattern.regex().find_iter(line).map(|words| (form, words.range())));
    }
    if found.iter().any(|(form, _)| !matches!(form.family, Class | Terminate)) {
        found.retain(|(form, _)| form.family != Class || form.meaning == Meaning::Retraction);
    }
    found.sort_by_key(|(_, words)| words.start);
    let mut taken_to = 0;
    found.retain(|(_, words)| {
        let is_free = words.start >= taken_to;
        if is_free {
            taken_to = words.end;
        }
        is_free
    });
    found
}
