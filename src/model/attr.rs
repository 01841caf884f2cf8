//! Attribute names. They are a public contract, and each is described in `docs/attributes.md`.

pub const JOB: &str = "gpuspan.job";
pub const OUTCOME: &str = "gpuspan.outcome";
pub const INCOMPLETE: &str = "gpuspan.incomplete";
pub const SOURCE: &str = "gpuspan.source";
pub const STEP_COUNT: &str = "gpuspan.step.count";
pub const STEP_TIME_MS: &str = "gpuspan.step.time_ms";
pub const UPLOAD_BYTES: &str = "gpuspan.upload.bytes";
pub const ERROR_TYPE: &str = "error.type";
pub const SESSION_ID: &str = "session.id";
pub const USER_ID: &str = "user.id";

pub const API_NAME: &str = "gradio.api_name";
pub const VIA: &str = "gradio.via";
pub const QUEUE_MS: &str = "gradio.queue_ms";
pub const BATCH_SIZE: &str = "gradio.batch_size";

pub const GPU_TIME_MS: &str = "gpu.time_ms";
pub const GPU_TIME_METHOD: &str = "gpu.time.method";
pub const GPU_SHARED_MS: &str = "gpu.time.shared_ms";
pub const GPU_EVENTS_MS: &str = "gpu.time.events_ms";
pub const KERNEL_COUNT: &str = "gpu.kernel.count";
pub const KERNEL_NAME: &str = "gpu.kernel.name";
pub const KERNEL_TIME_MS: &str = "gpu.kernel.time_ms";
pub const BUSY_MS: &str = "gpu.busy_ms";
pub const COPY_TIME_MS: &str = "gpu.copy.time_ms";
pub const COPY_BYTES: &str = "gpu.copy.bytes";
pub const CONCURRENT_REQUESTS: &str = "gpu.concurrent_requests";
pub const WAIT_MS: &str = "gpu.wait_ms";
pub const WAIT_CAUSED_MS: &str = "gpu.wait.caused_ms";
pub const BLOCKER_NAME: &str = "gpu.wait.blocker.name";
pub const BLOCKER_TRACE_ID: &str = "gpu.wait.blocker.trace_id";
pub const LINK_KIND: &str = "gpuspan.link.kind";
pub const LINK_NAME: &str = "gpuspan.link.name";

pub const DEVICE_INDEX: &str = "gpu.device.index";
pub const DEVICE_UUID: &str = "gpu.device.uuid";
pub const DEVICE_NAME: &str = "gpu.device.name";
pub const UTILIZATION_MEAN: &str = "gpu.device.utilization.mean";
pub const UTILIZATION_MAX: &str = "gpu.device.utilization.max";
pub const DEVICE_MEMORY_PEAK: &str = "gpu.device.memory.peak_bytes";
pub const DEVICE_MEMORY_TOTAL: &str = "gpu.device.memory.total_bytes";
pub const POWER_MEAN_W: &str = "gpu.device.power.mean_w";
pub const TEMPERATURE_MAX_C: &str = "gpu.device.temperature.max_c";
pub const SM_CLOCK_MIN_MHZ: &str = "gpu.device.sm_clock.min_mhz";
pub const THROTTLE_REASONS: &str = "gpu.device.throttle_reasons";

pub const METHOD: &str = "http.request.method";
pub const METHOD_ORIGINAL: &str = "http.request.method_original";
pub const ROUTE: &str = "http.route";
pub const STATUS_CODE: &str = "http.response.status_code";
pub const REQUEST_BODY_SIZE: &str = "http.request.body.size";
pub const RESPONSE_BODY_SIZE: &str = "http.response.body.size";
pub const URL_SCHEME: &str = "url.scheme";
pub const URL_PATH: &str = "url.path";
pub const URL_QUERY: &str = "url.query";
pub const SERVER_ADDRESS: &str = "server.address";
pub const SERVER_PORT: &str = "server.port";
pub const CLIENT_ADDRESS: &str = "client.address";
pub const PEER_ADDRESS: &str = "network.peer.address";
pub const PEER_PORT: &str = "network.peer.port";
pub const PROTOCOL_VERSION: &str = "network.protocol.version";
pub const USER_AGENT: &str = "user_agent.original";
