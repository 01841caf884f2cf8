//! What a job used of the GPU, and the state of the device meanwhile.

use super::fields::{summary, words};

words! {
    /// How a job's GPU time was obtained. Code that depends on it asks one of the questions below.
    pub enum TimeMethod {
        /// The job's own kernels, each one recorded.
        Kernels = "kernels",
        /// Recorded kernels, of which some served other jobs too.
        BatchShare = "batch_share",
        /// Kernels that were only counted, with lengths learnt from earlier ones.
        Forecast = "sampled",
        /// A pair of CUDA events around the function: an upper bound.
        Events = "events",
        /// A share of the device's utilization.
        Estimate = "estimate",
    }
}

impl TimeMethod {
    /// Whether the figure is a measurement of this job alone.
    pub fn is_exact(self) -> bool {
        self == Self::Kernels
    }

    /// Whether the job's kernels are known one by one, and so its copies and who blocked it.
    pub fn lists_kernels(self) -> bool {
        match self {
            Self::Kernels | Self::BatchShare | Self::Forecast => true,
            Self::Events | Self::Estimate => false,
        }
    }

    /// Figures may be set against each other only within one. A batch of one is `kernels`, and so is a
    /// job before forecasts start: apart, each would be a biased part.
    pub fn family(self) -> Self {
        if self.lists_kernels() { Self::Kernels } else { self }
    }

    /// Whether such figures, summed over jobs, are the time that the device really spent on them.
    pub fn adds_up(self) -> bool {
        match self {
            Self::Kernels | Self::BatchShare => true,
            Self::Forecast | Self::Events | Self::Estimate => false,
        }
    }
}

words! {
    pub enum MemoryMethod {
        /// Tensor by tensor, in PyTorch's pool.
        Allocator = "allocator",
        /// By the driver's allocation calls.
        Driver = "driver",
    }
}

summary! {
    #[derive(Copy)]
    pub struct GpuTime {
        ms: f64 = GPU_TIME_MS,
        method: TimeMethod = GPU_TIME_METHOD,
    }

    #[derive(Default)]
    pub struct GpuSummary {
        /// Another process took turns on the device, and its turns count as this job's kernels.
        is_inflated: bool = INFLATED,
        was_probe_paused: bool = PROBE_PAUSED,
        time: Option<GpuTime>,
        /// What 95% of such forecasts are within.
        error_ms: Option<f64> = GPU_ERROR_MS,
        cost: Option<f64> = COST,
        /// The part of the time that is a share of kernels with no tag.
        shared_ms: Option<f64> = GPU_SHARED_MS,
        kernel_count: Option<u64> = KERNEL_COUNT,
        copy_ms: Option<f64> = COPY_TIME_MS,
        copy_bytes: Option<u64> = COPY_BYTES,
    }

    /// Time behind other jobs on the GPU.
    #[derive(Copy, Default)]
    pub struct Blocked {
        /// With a kernel launched.
        kernel_ms: Option<f64> = WAIT_MS,
        /// With only a copy launched.
        copy_ms: Option<f64> = COPY_WAIT_MS,
    }

    #[derive(Default)]
    pub struct MemorySummary {
        pool_allocated_bytes: Option<u64> = POOL_ALLOCATED_BYTES,
        pool_reserved_bytes: Option<u64> = POOL_RESERVED_BYTES,
        peak_bytes: Option<u64> = MEMORY_PEAK_BYTES,
        retained_bytes: Option<u64> = MEMORY_RETAINED_BYTES,
        method: Option<MemoryMethod> = MEMORY_METHOD,
    }

    /// A function whose finished jobs hold more and more memory.
    #[derive(Copy)]
    pub struct Leak {
        held_bytes: u64 = LEAK_HELD_BYTES,
        bytes_per_request: u64 = LEAK_BYTES_PER_REQUEST,
        /// An estimate, until the card is full.
        requests_left: u64 = LEAK_REQUESTS_LEFT,
    }

    /// One whole device while a job ran.
    #[derive(Default)]
    pub struct DeviceSummary {
        index: Option<u32> = DEVICE_INDEX,
        uuid: Option<String> = DEVICE_UUID,
        name: Option<String> = DEVICE_NAME,
        utilization_mean: Option<f64> = UTILIZATION_MEAN,
        utilization_max: Option<f64> = UTILIZATION_MAX,
        memory_peak_bytes: Option<u64> = DEVICE_MEMORY_PEAK,
        memory_total_bytes: Option<u64> = DEVICE_MEMORY_TOTAL,
        power_mean_w: Option<f64> = POWER_MEAN_W,
        temperature_max_c: Option<u32> = TEMPERATURE_MAX_C,
        sm_clock_min_mhz: Option<u32> = SM_CLOCK_MIN_MHZ,
        throttle_reasons: Option<Vec<String>> = THROTTLE_REASONS,
        sm_activity: Option<f64> = SM_ACTIVITY,
        tensor_activity: Option<f64> = TENSOR_ACTIVITY,
        bandwidth_activity: Option<f64> = BANDWIDTH_ACTIVITY,
        canary_mean_ms: Option<f64> = CANARY_MEAN_MS,
        canary_baseline_ms: Option<f64> = CANARY_BASELINE_MS,
    }

    /// A job's share of its devices' energy.
    #[derive(Copy, Default)]
    pub struct EnergySummary {
        above_idle_j: Option<f64> = ENERGY_J,
        idle_j: Option<f64> = IDLE_ENERGY_J,
    }

    /// Another process that ran kernels on the job's device.
    pub struct Neighbour {
        pid: u32 = NEIGHBOUR_PID,
        name: Option<String> = NEIGHBOUR_NAME,
        utilization: f64 = NEIGHBOUR_UTILIZATION,
    }

    /// A device's clocks were held down for power or heat.
    pub struct Throttling {
        device_index: u32 = DEVICE_INDEX,
        reasons: Option<Vec<String>> = THROTTLE_REASONS,
    }
}

impl GpuSummary {
    pub fn time_ms(&self) -> Option<f64> {
        Some(self.time?.ms)
    }

    pub fn method(&self) -> Option<TimeMethod> {
        Some(self.time?.method)
    }

    pub fn lists_kernels(&self) -> bool {
        self.method().is_some_and(TimeMethod::lists_kernels)
    }

    pub fn is_forecast(&self) -> bool {
        self.method() == Some(TimeMethod::Forecast)
    }
}

impl Blocked {
    /// Both kinds of waiting, as `gpu.wait.caused_ms` counts both.
    pub fn total_ms(self) -> Option<f64> {
        self.kernel_ms.into_iter().chain(self.copy_ms).reduce(|kernels, copies| kernels + copies)
    }
}
